"""An export's model card."""

import json
from pathlib import Path

from conmt_fast.data.languages import get_base_code, get_english_name
from conmt_fast.exporting.bundle import ExportBundle
from conmt_fast.runtime.files import write_lines

# The lower bounds of pyproject.toml.
MIN_VERSIONS = {
    "torch": "2.11",
    "ctranslate2": "4.9.6",
    "transformers": "5.27.1",
    "sentencepiece": "0.2.3",
    "sentencex": "1.0.32",
    "babel": "2.19.0",
    "regex": "2027.1.8",
}

_CARD = """\
---
language: {languages}
library_name: {library}
tags: [translation]
---
# Translation model{direction}

{origin}

It needs Python 3.12 and Transformers {transformers_version}, or later releases. An earlier
Transformers can load the wrong weights or tokenizer without an error.

```sh
pip install {requirements}
python inference.py < source.txt > translation.txt
```

`inference.py` translates in batches with a beam of {beam}, as `conmt translate` does. It splits
lines into sentences, keeps numbers, placeholders and tags, and logs the faults that remain. With
this directory on `sys.path`, it is also a module:

```python
from inference import Translator

translations = Translator().translate(["The first line.", "The second line."])
```"""


def write_card(directory: Path, bundle: ExportBundle, library: str) -> None:
    languages = [*(bundle.source_lang or "").split(","), bundle.translator.languages.target or ""]
    codes = [code for code in map(get_base_code, languages) if code is not None]
    direction = ""
    if len(codes) == len(languages):
        *sources, target = map(get_english_name, codes)
        direction = f": {', '.join(sources)} to {target}"
    origin = f"{bundle.model.origin} with conmt-fast, by the method `{bundle.method}`."
    if bundle.method is None:
        origin = "A pretrained model, exported by conmt-fast with no further training."
    unused = "ctranslate2" if library == "transformers" else "torch"
    requirements = [f'"{name}>={least}"' for name, least in MIN_VERSIONS.items() if name != unused]
    card = _CARD.format(
        languages=json.dumps(codes),
        library=library,
        direction=direction,
        origin=origin,
        transformers_version=MIN_VERSIONS["transformers"],
        requirements=" ".join(requirements),
        beam=bundle.translator.search.beam_size,
    )
    write_lines(directory / "README.md", [card])
