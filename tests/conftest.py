import os
import re
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
# huggingface_hub reads it on import, and its HTTP client overflows on an inherited value of days.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# Slow cases of parametrized tests whose other cases are in the first tier.
SLOW_CASES = re.compile(
    r"(?!test_check_passes\[triton-interpreted-fp16).*triton-interpreted"
    r"|test_examples_run\[(?!README|ops)"
    r"|test_compile_as_one_graph\[(cpu|cuda-emulated)"
    r"|test_replayed_updates_equal_eager_ones\[accumulated"
    r"|test_a_run_stopped_in_every_stage.*\[(bf16|fp32)"
    r"|test_exports_match_the_run_after_updates\[(?!t5\])"
    r"|test_recipe_runs_both_stages\[(?!wmt16)"
    r"|test_a_run_of_format_1_keeps_what_it_was_trained_with\[nllb"
    r"|test_each_conversion_of_a_pretrained_model_gives_its_output\[t5"
    r"|test_the_loss_is_the_kl_divergence_of_transformers\[marian"
    r"|test_log_probabilities_and_translations_match\[post"
    r"|test_a_hub_model.*flan"
    r"|test_fp16_with_a_loss_scale.*\[cpu-baseline"
)


def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_CASES.match(item.name):
            item.add_marker(pytest.mark.slow)
    # One worker trains the shared example run first, so that no other waits for it.
    first = next((item for item in items if "example_run" in item.fixturenames), None)
    items.sort(key=lambda item: ("example_run" in item.fixturenames) - 2 * (item is first))


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_data():
    """Return the directory of real corpora that docs/development.md describes."""
    directory = os.environ.get("CONMT_DATA")
    if not directory:
        pytest.skip("CONMT_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def hub_model():
    """Return a function that returns a hub model's name, or skips if it is unreachable."""

    def require_model(name):
        try:
            pytest.importorskip("huggingface_hub").hf_hub_download(name, "config.json")
        except Exception as error:
            pytest.skip(f"{name} cannot be fetched: {type(error).__name__}")
        return name

    return require_model
