"""SmolLM3's keys for its layers without RoPE, and for its windows."""

import pytest
from models.test_configs import assert_as_transformers, copied, warnings  # noqa: F401
from support import load

from octavo import OctavoError

DERIVED = {"no_rope_layers": None, "layer_types": None}
SPELLINGS = {
    "the published keys": {"use_sliding_window": False, "sliding_window": None}
    | {"layer_types": ["full_attention"] * 4, "no_rope_layers": [1, 1, 1, 0]}
    | {"pretraining_tp": 2, "max_window_layers": 28, "rope_theta": 5e6, "rope_scaling": None},
    "an interval": DERIVED | {"no_rope_layer_interval": 2},
    "no RoPE at all": DERIVED | {"no_rope_layer_interval": 1},
    "a longer list": DERIVED | {"no_rope_layers": [0, 1, 1, 0, 1]},
    "a window that is off": DERIVED | {"use_sliding_window": False},
    "a window without a size": DERIVED | {"sliding_window": None},
    "layer_types over the switch": {"use_sliding_window": False}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_config_matches_transformers_without_a_warning(copied, caplog, spelling):  # noqa: F811
    def change(config):
        if "rope_theta" in SPELLINGS[spelling]:
            del config["rope_parameters"]
        config |= SPELLINGS[spelling]

    assert_as_transformers(copied("smollm3", change))
    assert not warnings(caplog)


def test_the_defaults_match_transformers(copied):  # noqa: F811
    def change(config):
        for key in (*DERIVED, "no_rope_layer_interval", "rope_parameters", "use_sliding_window"):
            del config[key]

    assert_as_transformers(copied("smollm3", change))


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        ("no_rope_layers", "1110", "must be a list"),
        ("no_rope_layers", [], "has 0 items for 4 layers"),
        ("no_rope_layers", [1, 0], "has 2 items for 4 layers"),
        ("no_rope_layers", [1, 1, 2, 0], "has 2, not 0 or 1"),
        ("no_rope_layers", [1, 1, "0" * 9999, 0], "has .*, not 0 or 1"),
        ("no_rope_layer_interval", 0, "must be a whole number"),
        ("use_sliding_window", "no", "must be true or false"),
        ("sliding_window", 0, "must be a whole number"),
        ("sliding_window", None, "is missing"),
    ],
    ids=lambda each: str(each)[:24],
)
def test_a_bad_value_gets_a_short_error(copied, key, value, problem):  # noqa: F811
    folder = copied("smollm3", lambda config: config.update({key: value}))
    with pytest.raises(OctavoError, match=f"{key} {problem}") as refusal:
        load(folder)
    assert len(str(refusal.value).replace(str(folder), "")) < 250
