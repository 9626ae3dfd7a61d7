import csv
import io

import pytest
from data.trees import everything, federation, put
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwin.errors import UserError

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=120)
FILES = ["001.png", "a b.png", "x,y.png", "x;y.png", 'say "a".png', "é.png"]
CLEAN = b"path,site,label,patient,split\n001.png,a,benign,01,train\na b.png,b,malignant,02,val\n"

records = st.lists(
    st.tuples(
        st.sampled_from(FILES),
        st.sampled_from(["NA", "None", "St. Mary, East", "São Paulo", "03"]),
        st.sampled_from(["benign", "NA", "None", "1", "ER+", "ER-", "bénin"]),
        st.sampled_from(["007", "7", "1e5", "P-1", ""]),
        st.sampled_from(["train", "val", "test", ""]),
        st.text('ab,;\t|"\n é', max_size=8),
    ),
    min_size=1,
    unique_by=lambda record: record[0],
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return put(tmp_path_factory.mktemp("fuzz"), *FILES)


@SEEDED
@given(
    records=records,
    order=st.permutations(range(6)),
    delimiter=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
    above=st.lists(st.sampled_from([[], ["Images, by site"], ["", ""], ["Site", "all"]]), max_size=3),
    case=st.sampled_from([str.lower, str.upper, str.title]),
)
def test_what_was_written_is_read(root, records, order, delimiter, ending, quoting, encoding, above, case):
    text, header = (
        io.StringIO(),
        [case(name) for name in ("file", "site", "label", "patient id", "split", "note")],
    )
    writer = csv.writer(text, delimiter=delimiter, lineterminator=ending, quoting=quoting)
    writer.writerows(above + [[row[place] for place in order] for row in (header, *records)])
    (root / "manifest.csv").write_bytes(text.getvalue().encode(encoding))
    expected = {}
    for file, site, *rest, _ in sorted(records):
        expected.setdefault(site, []).append((file, *rest))
    assert everything(federation(root), root) == expected


@settings(SEEDED, max_examples=400)
@given(
    edits=st.lists(
        st.tuples(
            st.integers(0, len(CLEAN)),
            st.integers(0, 6),
            st.binary(max_size=4)
            | st.sampled_from([b'"', b",", b"\n", b"\r", b"\0", b"/", b"..", b"\xff\xfe", b"_"]),
        ),
        max_size=5,
    ),
    skip_bad=st.booleans(),
)
def test_damage_gives_sound_sites_or_a_message(root, edits, skip_bad):
    content = bytearray(CLEAN)
    for start, length, new in edits:
        content[start : start + length] = new
    (root / "manifest.csv").write_bytes(content)
    try:
        sites = everything(federation(root, skip_bad=skip_bad), root)
    except UserError as error:
        assert "manifest.csv" in str(error)
    else:
        assert sites and all(sites) and all(sites.values())
        for file, label, _, split in (row for found in sites.values() for row in found):
            assert (root / file).is_file() and label and split in ("", "train", "val", "test")
