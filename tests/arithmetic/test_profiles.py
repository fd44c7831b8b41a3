import pickle

import pytest

import fakelowp as fl
from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.arithmetic.profile_files import profile_to_toml

CUSTOM = fl.Profile(
    'my "chip" é\n',
    fl.Format(6, 9),
    fl.Chain("e4m3", product=fl.Format(5, 4, bias=9)),
    saturate=True,
)
MINIMAL = 'format_version = 1\nstorage = "fp16"\n[unit]\nfamily = "chain"\ninput = "fp16"\n'


@pytest.mark.parametrize("profile", [*PROFILES.values(), CUSTOM], ids=lambda p: p.name[:12])
def test_profiles_survive_toml_and_pickle(profile, tmp_path):
    (path := tmp_path / "p.toml").write_text(profile_to_toml(profile), encoding="utf-8")
    assert {fl.get_profile(path), pickle.loads(pickle.dumps(profile))} == {profile}
    assert fl.get_profile(str(path)).evidence == profile.evidence


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(encoding, tmp_path):
    (path := tmp_path / "chip.toml").write_text(MINIMAL.upper(), encoding=encoding, newline="\r\n")
    assert fl.get_profile(path) == fl.Profile("chip", "fp16", fl.Chain("fp16"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("storage", "storge", "unknown key 'storge' .did you mean 'storage'"),
        ("input", "inptu", "in unit: unknown key 'inptu'"),
        ('storage = "fp16"', "", "'storage' is missing"),
        ('storage = "fp16"', 'storage = "fp16"\nStorage = "bf16"', "'storage' is given twice"),
        ("[unit]", 'saturate = "yes"\n[unit]', "saturate must be a bool"),
        ('"chain"', '"chian"', "unknown family"),
        ("= 1", "= 3", "format_version is 3"),
        ("[unit]", "[unit", "not valid TOML"),
        ("[unit]", "x = " + "[" * 5000, "nested too deeply|not valid TOML"),
        pytest.param("[unit]", "#" * (1 << 24), "at most 16777216 bytes", id="too long"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_files_name_the_cause(old, new, message, tmp_path):
    (path := tmp_path / "chip.toml").write_text(MINIMAL.replace(old, new))
    with pytest.raises(ValueError, match=f"chip.toml: .*({message})"):
        fl.get_profile(path)


def test_unknown_profile_suggests_one():
    with pytest.raises(ValueError, match="did you mean 'fp16-acc32'"):
        fl.get_profile("fp16_acc32")
