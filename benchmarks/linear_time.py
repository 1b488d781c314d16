"""Shows how the time of splitting and checking a line grows with its length, on repetitive text.

A line ten times as long takes about 10 times as long in linear time, and 100 times in quadratic.
"""

import time

from conmt_fast.data.readers.columns import Languages
from conmt_fast.inference.text_config import create_text_config
from conmt_fast.text.sentences import split_line

FRAGMENTS = [
    *(
        "12,5 ",
        "{",
        "<a b ",
        "<b>",
        "a.",
        "1 111 ",
        "%s ",
        "www.",
        "a1-",
        "/a",
        "a-",
        "`",
        "<%",
        "1 ein",
    ),
    *("er kam. ", "Dr. ", "3. ", "a.", ". ", "?!", "<a ", ".<b>", ".[1", '."', "Ab.Cd"),
]
CHECKER = create_text_config(Languages("de", "en"), None).create_checker()


def measure_seconds(line):
    start = time.process_time()
    split_line(f"Ab {line} c", "de", (), 1)
    CHECKER.check(CHECKER.parse_source(line), line.replace("2", "3") + "1")
    return time.process_time() - start


def main():
    for fragment in FRAGMENTS:
        _, short, long = (measure_seconds(fragment * count) for count in (1, 400, 4000))
        print(f"{fragment!r:16} {1000 * long:8.1f} ms {long / short:6.1f} times")


if __name__ == "__main__":
    main()
