import gzip
import json

import numpy as np
import pytest

from moesim.base.errors import InputError
from moesim.base.files import shipped
from moesim.serve import request_files
from moesim.serve.request_files import read_requests

PLAIN = "arrival_s,input_len,output_len\n10,600,20\n10.5,40,7\n13,1100,1\n"
ROWS = [(0, 600, 20), (0.5, 40, 7), (3, 1100, 1)]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def hashed(block_tokens, per_second, **more):
    return jsonl(
        more
        | {"timestamp": at * per_second, "input_length": prompt, "output_length": answer}
        | {"hash_ids": list(range(-(-prompt // block_tokens)))}
        for at, prompt, answer in ROWS
    )


FORMS = {
    "plain": PLAIN,
    "azure-2023": "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.6805900,600,20\n"
    "2023-11-17 00:00:00.1805900,40,7\n2023-11-17 00:00:02.6805900,1100,1\n",
    "azure-2024": "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-10 00:00:00+00:00,600,20\n"
    "2024-05-10 00:00:00.500000+00:00,40,7\n2024-05-10 02:00:03+02:00,1100,1\n",
    "burstgpt": "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,a,2,GPT-4,600,20,620,API log\n5.5,,1,GPT-4,40,7,47,API log\n8,b,1,ChatGPT,1100,1,1101,Conversation log\n",
    "floats": PLAIN.replace("600", "6.000e+02").replace("40", "40.0"),
    "vidur": PLAIN.replace("arrival_s,input_len,output_len", "arrived_at,num_prefill_tokens,num_decode_tokens"),
    "milliseconds": "output_len,arrival_ms,input_len\n20,0,600\n7,500,40\n1,3000,1100",
    "mooncake": hashed(512, 1000),
    "bailian": hashed(16, 1, chat_id=1, parent_chat_id=-1, type="text", turn=1),
    "jsonl": "\n" + jsonl({"Arrival_s": at, "input_len": float(a), "output_len": str(b)} for at, a, b in ROWS) + "\n",
    "dated-jsonl": jsonl({"time": f"2025-01-01T00:00:0{at}Z", "input_len": a, "output_len": b} for at, a, b in ROWS),
    "spreadsheet": "\ufeffMonday\r\n\r\nArrival s;Input len;Output len;\r\n0;600;20;\r\n;;;\r\n0,5; 40,0;7;\r\n"
    "# note\r\n3;1100;1;\r\n",
    "texts": 'arrival_s,input_len,output_len,text\n0,600,20,"a\n""b""\n1,2,3,c"\n0.5,40,7,"d\ne"\n3,1100,1,"f\ng"\n',
}


@pytest.fixture
def read(tmp_path):
    def run(text, name="trace.txt"):
        data = text.encode() if isinstance(text, str) else text
        (tmp_path / name).write_bytes(data)
        return read_requests(tmp_path / name)

    return run


def rows_of(requests):
    return list(zip(requests.arrivals_s, requests.input_lens, requests.output_lens, strict=True))


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_requests(read, form):
    requests = read(FORMS[form])
    assert (rows_of(requests), requests.notes) == (ROWS, ())
    assert requests.block_tokens == {"mooncake": 512, "bailian": 16}.get(form, 0)
    assert rows_of(read(gzip.compress(FORMS[form].encode()), "trace.gz")) == ROWS


@pytest.mark.parametrize("form", FORMS)
def test_where_a_batch_ends_changes_nothing(read, monkeypatch, form):
    for characters in range(30, 90, 3):
        monkeypatch.setattr(request_files, "BATCH_CHARACTERS", characters)
        assert rows_of(read(FORMS[form])) == ROWS


def test_failed_requests_are_left_out_and_noted(read):
    requests = read("Timestamp,Request tokens,Response tokens\n1,9,0\n5,472,18\n6,0,0\n45,87,23\n")
    assert rows_of(requests) == [(0, 472, 18), (40, 87, 23)]
    assert "2 of 4" in requests.notes[0]


def test_sorting_takes_the_hashes_along(read):
    requests = read("".join(reversed(FORMS["mooncake"].splitlines(keepends=True))))
    assert (rows_of(requests), requests.blocks) == (ROWS, [[0, 1], [0], [0, 1, 2]])
    assert "sorted" in requests.notes[0]


def test_times_are_optional(read):
    requests = read("input_len,output_len\n5,6\n")
    assert (requests.arrivals_s, requests.blocks, requests.input_lens.dtype) == (None, None, np.int64)


def test_the_size_of_a_block_follows_from_the_hashes(read):
    assert read(hashed(64, 1).replace("timestamp", "arrival_s")).block_tokens == 64


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("input_len,output_len\n\n", "no requests"),
        ("input_len,output_len\n5,0\n", "every request"),
        (PLAIN.replace("arrival_s", "timestamp"), "seconds or milliseconds. Call them arrival_s"),
        (PLAIN.replace("arrival_s", "start"), "seconds or milliseconds"),
        (hashed(16, 1), "seconds or milliseconds"),
        (hashed(100, 1), "how many tokens a block has"),
        ("time,end_time,input_len,output_len\n1,2,3,4\n", "time and end_time may each"),
        ("input_len,prompt_tokens,output_len\n1,2,3\n", "Keep one"),
        ("input_len,output_len,hash_ids\n1,2,[3]\n", "JSONL only"),
        (PLAIN.replace("1100", "1.100"), "line 4: '1.100'"),
        (PLAIN.replace("1100", "1.000"), "line 4: '1.000' is not a length"),
        (PLAIN.replace("40", "-40"), "line 3: '-40'"),
        (PLAIN.replace("40", ""), "line 3: ''"),
        (PLAIN.replace("40", str(2**24 + 1)), "line 3.*limit of 16,777,216"),
        (PLAIN.replace("10.5", "nan"), "line 3: 'nan'"),
        (PLAIN[:-4], "line 4: 2 cells"),
        (FORMS["azure-2024"].replace("+02:00", ""), "line 4.*zone"),
        (FORMS["mooncake"][:-9], "line 3.*whole JSON"),
        (FORMS["mooncake"].replace("1100", "99999999"), "line 3.*16,777,216"),
        (FORMS["mooncake"].replace("500.0", '"soon"'), "line 2: 'soon'"),
        ('{"input_len": 1, "output_len": 1}\n{"input_len": 1, "output_len": 1, "arrival_s": 2}', "line 2.*arrival_s"),
        ('{"prompt": "hello"}', "no columns for the lengths"),
        (PLAIN.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_names_its_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_cut_archive_is_refused(read):
    with pytest.raises(InputError, match="whole"):
        read(gzip.compress(PLAIN.encode())[:-12], "trace.csv.gz")


@pytest.mark.parametrize("rows", ["1,1\n" * 11, "unparsed\n" * 2000], ids=["just", "far"])
def test_too_many_requests_are_refused(read, monkeypatch, rows):
    monkeypatch.setattr(request_files, "MAX_REQUESTS", 10)
    with pytest.raises(InputError, match="limit of 10 requests"):
        read("input_len,output_len\n" + rows)


def test_the_example_is_the_chat_trace_that_the_docs_describe():
    requests = read_requests(shipped("examples") / "requests.csv")
    figures = (len(requests) / requests.arrivals_s[-1], requests.input_lens.mean(), requests.output_lens.mean())
    assert figures == pytest.approx((12, 2000, 400), rel=0.06)
