"""From stored counts to data that a method can take."""
