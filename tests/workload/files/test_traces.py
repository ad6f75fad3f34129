import gzip
import json
import math
import os
import random
from itertools import islice
from pathlib import Path

import msgspec
import pytest

from llm_users.config import TraceWindow
from llm_users.datatypes.record import Record
from llm_users.errors import InputError
from llm_users.workload import Job, Turn, blocks
from llm_users.workload.files import read_trace

SAMPLES = Path(__file__).parents[4] / "shared" / "data" / "traces"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
BURST = "Timestamp,Model,Request tokens,Response tokens\n"
PLAIN = "timestamp_s,input_tokens,output_tokens\n"


def request(at, tokens_in, tokens_out, scenario="default"):
    return Job(0, [Turn(tokens_in, tokens_out)], at, scenario)


ROWS = [request(0, 374, 44), request(4.25, 1396, 109)]


def azure(*times):
    return AZURE + "".join(f'"{time}",5,5\n' for time in times)


def plain(times):
    return PLAIN + "".join(f"{time},5,5\n" for time in times)


@pytest.mark.parametrize(
    ("name", "span", "tokens_in", "tokens_out"),
    [
        ("azure2023_conv_200.csv", 61.26, 180_695, 47_050),
        ("mooncake_conversation_200.jsonl", 72, 2_782_179, 71_379),
    ],
)
def test_published_samples(name, span, tokens_in, tokens_out):
    if not (SAMPLES / name).exists():
        pytest.skip("the published samples are not in this checkout")
    trace = read_trace(SAMPLES / name)
    rows = list(trace)
    assert (trace.warnings, len(rows), round(rows[-1].at, 2)) == ([], 200, span)
    assert sum(row.turns[0].input_tokens for row in rows) == tokens_in
    assert sum(row.turns[0].output_tokens for row in rows) == tokens_out


@pytest.mark.parametrize(
    "content",
    [
        AZURE + "2023-11-16 18:15:46.5000000,374,44\r\n2023-11-16 18:15:50.7500000,1396,109",
        "sep=;\nMy trace;;\n;;\n timestamp ;Context Tokens;GENERATED_TOKENS;\n"
        "16.11.2023 18:15:46,5;374;44;\n;;\n16.11.2023 18:15:50,75;1.396;109;\n",
        "Response tokens\tTimestamp\tRequest tokens\n44,0\t5,5\t374\n109\t9,75\t1 396\n",
        BURST + "5,GPT-4,374,44\n" + BURST + '9.25,GPT-4,"1,396",109\nTotal,,1770,153\n',
        "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,374,44\n4.25,1396,109\n",
        "time (ms)|prompt_tokens|completion_tokens\n0|374|44\n4250|1396|109\n",
        AZURE + "1700000000000,374,44\n1700000004250,1396,109\n",
        '{"timestamp": 100, "input_length": 374, "output_length": 44}\n\n'
        '{"Timestamp": "4350", "input_length": 1396.0, "output_length": 109}',
        '[\n{"timestamp": 1700000000, "input_length": 374, "output_length": 44},\n'
        '{"timestamp": 1700000004.25, "input_length": 1396, "output_length": 109}]',
    ],
)
def test_layouts(save, content):
    assert list(read_trace(save(content))) == ROWS
    assert list(read_trace(save(gzip.compress(content.encode("utf-16"))))) == ROWS


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2024-01-31T23:59:59Z", "2024-02-01T01:00:01+01:00"),
        ("2024-01-31 23:59:59.0+00:00", "2024-01-31 19:00:01 -0500"),
        ("1/31/2024 11:59:59 PM", "2/1/2024 12:00:01 AM"),
        ("31/01/24 23:59:59", "01/02/24 00:00:01"),
        ("01/02/2024 10:00:00", "01/02/2024 10:00:02"),
        ("01.02.2024 23:59:59", "02.02.2024 00:00:01"),
        ("2024/1/31 23:59:59 PST", "2024/2/1 0:00:01 PST"),
        ("Wed, 31 Jan 2024 23:59:59 GMT", "Thu, 01 Feb 2024 00:00:01 GMT"),
        ("January 31, 2024 11:59:59 p.m.", "February 1, 2024 12:00:01 a.m."),
        ("31-Jan-24 23:59:59", "01-Feb-24 00:00:01"),
        ("20240131T235959Z", "20240201T000001Z"),
    ],
)
def test_date_spellings(save, first, second):
    assert [row.at for row in read_trace(save(azure(first, second)))] == [0, 2]


def test_a_later_row_settles_how_dates_and_numbers_are_spelt(save):
    trace = read_trace(save(azure("01/02/2024 0:00:00", "02/02/2024 0:00:00", "13/02/2024 0:00:00")))
    assert [row.at / 86400 for row in trace] == [0, 1, 12]
    trace = read_trace(save("Timestamp;Request tokens;Response tokens\n1,000;5;5\n1,500;5;5\n2,25;5;5\n"))
    assert [row.at for row in trace] == [0, 0.5, 1.25]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (azure("01/02/2024 10:00:00", "02/02/2024 10:00:00"), "line 3: .*day could be its month"),
        (azure("2024-01-01 10:00:00", "2024-01-01 10:00:00+02:00"), "line 3: .*time zone"),
        (azure("2024-02-30 10:00:00"), "line 2: .*not a date"),
        (azure("2024-01-01"), "no time of day"),
        (azure("15:46.7"), "not a date"),
        (azure("45246.76096"), "timestamp_s or timestamp_ms"),
        ("Timestamp;Request tokens;Response tokens\n1,500;5;5\n", "line 2: .*1.5 or 1500"),
        (BURST + "5,5,GPT-4,374,44\n", "line 2: .*more cells"),
        (PLAIN + "0,5,5\n1,1.234,5\n", "line 3: input_tokens is `1.234`"),
        (PLAIN + "0,-5,5\n", "from 1 to"),
        (PLAIN + "nan,5,5\n", "write a number"),
        (PLAIN + "0,5\n", "output_tokens is missing"),
        (PLAIN + '0,"5,5\n1,5,5\n', "line 2: a quote"),
        (PLAIN, "no row to send"),
        ("time,timestamp,input_tokens,output_tokens\n", "could each be meant"),
        ("when,size\n1,2\n", "found when,size, but a trace needs"),
        ("", "found nothing"),
        ('{"timestamp": 0, "input_length": true, "output_length": 1}', "whole number"),
        ('{"timestamp": 0, "timestamp": 1, "input_length": 1, "output_length": 1}', "given twice"),
        ('{"timestamp": 0, "input_length": 1, "output_length": 1, "hash_ids": ["a"]}', "hash_ids"),
        ('{"timestamp": 0, "input_length": 1, "output_length": 1}\n{oops}\n', "line 2: .*not valid JSON"),
    ],
)
def test_errors_come_on_opening(save, content, words):
    with pytest.raises(InputError, match=words) as caught:
        read_trace(save(content))
    assert "data.csv" in str(caught.value)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (azure("2024-01-31 10:00"), "has no seconds"),
        ('{"timestamp": 0.5, "input_length": 1, "output_length": 1}', "read as milliseconds"),
        ('{"timestamp": 0, "input_length": 6400, "output_length": 1, "hash_ids": [1]}', "512 tokens"),
    ],
)
def test_doubts_are_announced(save, content, words):
    assert words in read_trace(save(content)).warnings[0]


def test_failed_requests_are_counted_once_however_often_the_file_is_read(save):
    trace = read_trace(save(BURST + "1,a,9,0\n2,a,9,5\n3,a,0,0\n"))
    assert list(trace) == list(trace) == [request(0, 9, 5)]
    assert trace.warnings == [
        "data.csv: skipped 2 records with no tokens in or out, as a failed request has "
        "(the first at line 2).",
        "data.csv: `Model` is not used.",
    ]


def test_hash_ids_and_the_order_of_a_burst_are_kept(save):
    lines = [{"timestamp": 0, "input_length": n, "output_length": 1, "hash_ids": [0, n]} for n in (900, 600)]
    trace = read_trace(save("\n".join(map(json.dumps, lines))))
    assert [job.turns[0].new_blocks for job in trace] == [blocks.pack([0, n]) for n in (900, 600)]


@pytest.mark.parametrize("size", [1, 16, 64, 100, 512])
@pytest.mark.parametrize("rounded", [math.ceil, math.floor])
def test_the_block_size_is_inferred(save, size, rounded):
    rows = [
        {"timestamp": 0, "input_length": n, "output_length": 1, "hash_ids": [*range(rounded(n / size))]}
        for n in (601, 1777, 9990)
    ]
    path = save("\n".join(map(json.dumps, rows)))
    assert ({job.block_size for job in read_trace(path)}, read_trace(path).warnings) == ({size}, [])
    assert {job.block_size for job in read_trace(path, block_size=7)} == {7}


def test_a_scenario_named_sum_is_no_row_of_totals(save):
    assert list(read_trace(save(f"scenario,{PLAIN}sum,0,5,5\nTotal,,5,5\n"))) == [request(0, 5, 5, "sum")]


def test_rows_out_of_order(save):
    trace = read_trace(save(plain([7, 5, 6])))
    assert [row.at for row in trace] == [0, 1, 2]
    assert "put 2 records into time order" in trace.warnings[0]
    with pytest.raises(InputError, match="oldest first"):
        read_trace(save(plain(range(20_000, 0, -1))))


def test_a_long_file_is_read_lazily_and_a_late_bad_row_is_skipped(save):
    trace = read_trace(save(plain([*range(12_000), "soon", 3, 12_000])))
    assert trace.warnings == []
    assert [row.at for row in trace] == list(range(12_001))
    assert "could not be read (line 12002: timestamp_s is `soon`" in trace.warnings[0]
    assert "out of time order (line 12003" in trace.warnings[1]


def test_window(save):
    path = save(plain(range(100, 12_100)))
    trace = read_trace(path, TraceWindow(start=9000.5, end=9003))
    assert [row.at for row in trace] == [row.at for row in trace] == [0.5, 1.5]
    assert [row.at for row in islice(read_trace(path, TraceWindow(end=2)), 9)] == [0, 1]
    for window in (TraceWindow(start=99), TraceWindow(start=0.2, end=0.8)):
        with pytest.raises(InputError, match=r"no row in workload\.window"):
            read_trace(save(plain(range(3))), window)


def test_our_own_results_replay_in_start_order_with_the_lengths_that_were_sent(save):
    records = [
        Record(
            status="ok" if n % 9 else "failed",
            start=1.7e9 + n / 4,
            prompt_tokens=n + 1,
            input_tokens=n + 9,
            requested_tokens=50,
            output_tokens=7 if n % 9 else None,
            scenario="chat" if n % 2 else "default",
        )
        for n in range(6000)
    ]
    random.Random(1).shuffle(records)
    trace = read_trace(
        save(b"\n".join(map(msgspec.json.encode, records)) + b'\n{"status":"o', "requests.jsonl")
    )
    assert list(trace) == [request(n / 4, n + 1, 50, "chat" if n % 2 else "default") for n in range(6000)]
    assert trace.warnings == [
        "requests.jsonl: skipped 1 record cut short at the end of the file (line 6001)."
    ]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="save it to a file"):
        read_trace(tmp_path / "pipe")


@pytest.mark.parametrize(("length", "model"), [("total_input_length", "a"), ("input_length", None)])
def test_only_a_trace_with_our_own_column_names_its_models(save, length, model):
    (job,) = read_trace(save(f"timestamp,{length},output_length,model\n0,5,5,a\n"))
    assert job.turns[0].model == model


def test_the_retries_of_an_earlier_run_are_not_replayed_as_requests(save):
    row = {"status": "failed", "start": 1.7e9, "prompt_tokens": 5, "requested_tokens": 5}
    trace = read_trace(
        save("".join(json.dumps(row | {"attempt": n}) + "\n" for n in (1, 2, 3)), "requests.jsonl")
    )
    assert len(list(trace)) == 1
    assert "skipped 2 records that repeat a request" in trace.warnings[0]
