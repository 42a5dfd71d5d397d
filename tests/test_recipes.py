"""Reading recipes, and changing them from the command line."""

import re

import numpy as np
import pytest
from msgspec import inspect

from petgan import import_scan
from petgan.core.errors import PetganError
from petgan.networks.paper import PaperConfig
from petgan.training.recipes import Recipe, adapt_recipe, as_table, parse_recipe, read_recipe, shipped_recipes

TEXT = 'preset = "paper"\n[network]\nwidth = 8\n[[stage]]\nsteps = 1000\n'
HEADER = """!INTERFILE :=
name of data file := absent.s
!type of data := PET
!PET data type := Emission
applied corrections := {arc correction}
!number format := float
!number of bytes per pixel := 4
imagedata byte order := LITTLEENDIAN
number of dimensions := 4
matrix axis label [4] := segment
!matrix size [4] := 1
matrix axis label [3] := axial coordinate
!matrix size [3] := { 15}
matrix axis label [2] := view
!matrix size [2] := 96
matrix axis label [1] := tangential coordinate
!matrix size [1] := 128
minimum ring difference per segment := { -1}
maximum ring difference per segment := { 1}
Number of rings := 8
Number of detectors per ring := 192
Inner ring diameter (cm) := 80
Distance between rings (cm) := 0.6
effective central bin size (cm) := 0.25
!END OF INTERFILE :=
"""


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_survive_a_checkpoint(name):
    recipe = read_recipe(name)
    assert parse_recipe(as_table(recipe), name) == recipe


def test_the_paper_recipe_has_the_papers_settings():
    recipe, weights = read_recipe("paper"), dict(adversarial=1, pixel=1, feature=10, style=1e-4, content=1e-4, ssim=5)
    assert all(vars(stage.losses) == weights for stage in recipe.stage)
    assert (recipe.config, recipe.receptive_field, recipe.vgg) == (PaperConfig(), 10, "timm/vgg19.tv_in1k")


def test_a_recipe_as_windows_saves_it_and_people_type_it(tmp_path):
    (tmp_path / "clean.toml").write_text(TEXT)
    typed = TEXT.replace("1000", "1e3").replace("paper", "Paper")
    (tmp_path / "typed.toml").write_bytes(typed.replace("\n", " \r\n\r\n").encode("utf-8-sig"))
    assert read_recipe(tmp_path / "typed.toml") == read_recipe(tmp_path / "clean.toml")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("width", "Widht", "network.Widht is not a setting (did you mean width?)"),
        ("8", "8.5", "network.width: expected int"),
        ("8", "0", "network.width: expected int >= 1"),
        ("[[stage]]", "[stage]", "each under [[stage]]"),
        ("1000", "1000\nlosses = { pixel = -1 }", "stage.1.losses.pixel: expected float >= 0"),
        ("1000", "1000\nlearning_rate = [nan, 0]", "stage.1.learning_rate.1: expected float"),
        ("1000", "1000\n[data]\nmix = { cats = 1 }", "data: mix must give positive shares"),
        ("1000", "1000\n[data]\nseed = -1", "data.seed: expected int >= 0"),
        ('"paper"', "paper", "not valid TOML"),
        ('"paper"', '"paper"\nversion = 2', "version must be one of 1"),
        ('"paper"', '"paper"\nreceptive_field = 12', "must be one of 10, 16, 70"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, cause):
    (tmp_path / "r.toml").write_text(TEXT.replace(old, new))
    with pytest.raises(PetganError, match=rf"r\.toml: .*{re.escape(cause)}"):
        read_recipe(tmp_path / "r.toml")


@pytest.mark.parametrize("name", ["paper", "fine-tune"])
def test_any_value_for_any_setting_is_taken_or_refused_in_words(name):
    rng, recipe, taken = np.random.default_rng(0), read_recipe(name), 0
    keys = [*as_table(recipe), *(f"stage.1.{key}" for key in as_table(recipe)["stage"][0])]
    keys += ["network.modules", "data.mix", "data.geometry", "data.extra", "stage.9.steps", "seed.x"]
    values = ["1", "-1", "0.5", "1e400", "true", "text", "", "[]", "[1, 2]", "[{}]", "{}", "{a=1}", "1979-05-27"]
    for _ in range(150):
        try:
            changed = adapt_recipe(recipe, settings=[f"{rng.choice(keys)}={rng.choice(values)}"])
        except PetganError:
            continue
        taken += 1
        assert parse_recipe(as_table(changed), name) == changed
    assert 0 < taken < 150


def numbers(kind, key=""):
    """Every number within a type, as (its setting, its own type)."""
    if isinstance(kind, inspect.DataclassType):
        return [found for field in kind.fields for found in numbers(field.type, f"{key}.{field.name}".lstrip("."))]
    if isinstance(kind, inspect.VarTupleType):
        return numbers(kind.item_type, f"{key}.1")
    inner = getattr(kind, "types", None) or getattr(kind, "item_types", ())
    own = [(key, kind)] if isinstance(kind, inspect.IntType | inspect.FloatType) else []
    return own + [found for part in inner for found in numbers(part, key)]


@pytest.mark.parametrize("name", ["fine-tune", "paper", "deeppet"])
def test_every_number_has_a_limit_that_its_refusal_states(name):
    recipe = adapt_recipe(read_recipe(name), scanner="mct")
    parts = {"": Recipe, "network": type(recipe.config), "data": type(recipe.data_config)}
    keys = [key for part, kind in parts.items() for key, _ in numbers(inspect.type_info(kind), part)]
    assert len(keys) > 35
    for key in keys:
        value = f"[{', '.join(keys.count(key) * ['1e11'])}]" if keys.count(key) > 1 else "100_000_000_000"
        with pytest.raises(PetganError, match=rf"{key.split('.')[-1]}.*expected (int|float) <= \d"):
            adapt_recipe(recipe, settings=[f"{key}={value}"])
    with pytest.raises(PetganError, match=r"`steps`.*from 1 to"):
        adapt_recipe(recipe, steps=10**11)


def test_steps_scale_all_stages():
    paper = read_recipe("paper")
    assert [stage.steps for stage in adapt_recipe(paper, steps=60).stage] == [20, 20, 10, 10]
    assert [adapt_recipe(paper, steps=steps).steps for steps in (1, 4, 5, 77)] == [4, 4, 5, 77]


def test_module_1_alone_drops_the_stages_of_module_2():
    recipe = adapt_recipe(read_recipe("paper"), settings=["network.modules=1"])
    assert [stage.train for stage in recipe.stage] == ["module1", "module1"]


def test_a_header_without_its_data_fixes_the_scanner(tmp_path):
    (tmp_path / "scan.hs").write_text(HEADER)
    data = adapt_recipe(read_recipe("fine-tune"), scanner=tmp_path / "scan.hs", psf_fwhm_mm=5).data
    found = [data["geometry"][key] for key in ("planes", "views", "bins", "plane_mm", "bin_mm")]
    assert [*found, data["psf_fwhm_mm"]] == pytest.approx([15, 96, 128, 3, 2.5, 5])


def test_any_file_that_info_reads_fixes_the_scanner(tmp_path):
    (tmp_path / "scan.hs").write_text(HEADER)
    np.ones((15, 96, 128), "<f4").tofile(tmp_path / "absent.s")
    import_scan(tmp_path / "scan.hs", tmp_path / "scan.h5")
    header, hdf5 = (adapt_recipe(read_recipe("paper"), scanner=tmp_path / name).data for name in ("scan.hs", "scan.h5"))
    assert hdf5["geometry"] == header["geometry"]
    np.save(tmp_path / "bare.npy", np.ones((3, 96, 128), "f4"))
    with pytest.raises(PetganError, match="states no bin size"):
        adapt_recipe(read_recipe("paper"), scanner=tmp_path / "bare.npy")
