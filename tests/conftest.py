from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of public test data that lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test data in ../shared are absent")
    return folder
