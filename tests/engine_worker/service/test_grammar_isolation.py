"""Real grammars crash and overrun the real llguidance. SIGSTOP makes a mask as late as needed."""

import asyncio
import re
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from render_serve.engine_worker.grammars.limits import Limits
from render_serve.engine_worker.sampling.grammar import GrammarCompiler
from render_serve.protocol.engine import NOT_STRICT, StructuredOutputs
from render_serve.protocol.errors import Overloaded, RenderError
from tests.support.data import ROOT, SMOL, model_folder
from tests.support.engines import drain, generate, request, run, tiny_engine, tiny_model
from tests.support.fleet import tokens_of
from tests.support.processes import is_running, wait_until

SIZE = 49155
BRIEF = Limits(idle_seconds=0)
WORDS = {"regex": "[a-z ]{400}"}
DIGITS = {"regex": "[0-9]{400}"}
AMBIGUOUS = {"grammar": "start: a\na: a a | a a a | /./"}
FREE = request([7, 8], ignore_eos=True)
FOREIGN = set()  # Servers that other test modules have left running.


def chain(length, link):
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"json": {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}}


def wide(tools):
    """Compiling takes about 80 KB and 1 ms for each tool."""
    fields = [{f"p{tool}_{n}": {"type": "string"} for n in range(8)} for tool in range(tools)]
    shapes = [{"type": "object", "properties": f, "additionalProperties": False} for f in fields]
    return {"json": {"anyOf": shapes}}


def constrained(constraint, prompt=(5, 6), **sampling):
    outputs = StructuredOutputs(**constraint)
    return request(prompt, structured_outputs=outputs, **{"temperature": 1, "seed": 0} | sampling)


@pytest.fixture(scope="module", autouse=True)
def _note_earlier_servers():
    FOREIGN.update(psutil.Process().children())


def processes():
    """The children of this module's fork servers."""
    found = set()
    for server in set(psutil.Process().children()) - FOREIGN:
        with suppress(psutil.NoSuchProcess):
            found.update(server.children())
    return found


def settle():
    wait_until(lambda: not processes())


@contextmanager
def stalled(engine, one):
    """A job that has had its first token, and whose process is stopped."""
    settle()
    job = engine.add(one)
    (process,) = processes()
    first = dict(engine.step())[job].token_ids
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
    yield job, first, process
    if is_running(process.pid):
        process.resume()


@pytest.fixture(scope="module")
def text():
    return (model_folder(SMOL) / "tokenizer.json").read_text()


@pytest.fixture(scope="module")
def compiler(text):
    return GrammarCompiler(text, SIZE, [2], BRIEF)


@pytest.fixture(scope="module")
def strict(text):
    limits = BRIEF._replace(
        processes=3, grammar_bytes=24 << 20, compile_seconds=1, mask_seconds=0.05
    )
    return GrammarCompiler(text, SIZE, [2], limits)


def engine_with(compiler, **options):
    engine = tiny_engine(200, tiny_model(vocab_size=SIZE), **options)
    engine.grammars = compiler
    return engine


@pytest.fixture(scope="module")
def alone(compiler):
    requests = {"words": constrained(WORDS), "digits": constrained(DIGITS), "free": FREE}
    return {name: run(engine_with(compiler), one)[0].tokens for name, one in requests.items()}


@pytest.mark.parametrize(
    "constraint",
    [
        chain(1000, lambda ref: {"type": "object", "properties": {"a": ref}}),
        chain(10_000, lambda ref: ref),
        {
            "grammar": "start: r0\nr20000: /b/\n"
            + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(20_000))
        },
    ],
    ids=["objects", "references", "rules"],
)
async def test_a_grammar_that_crashes_the_library_is_a_400(start, compiler, alone, constraint):
    worker = await start(engine_with(compiler))
    other = await worker.generate(constrained(WORDS))
    with pytest.raises(RenderError, match="crashed the grammar library") as caught:
        await worker.generate(constrained(constraint))
    assert (caught.value.status, caught.value.param) == (400, "structured_outputs")
    assert [token async for delta in other for token in delta.token_ids] == alone["words"]
    assert (await generate(worker, constrained(DIGITS))).tokens == alone["digits"]


def test_a_grammar_past_its_memory_is_a_400(strict):
    with pytest.raises(RenderError, match="more than 24 MiB of memory"):
        strict.compile(StructuredOutputs(**wide(1000)))


def test_a_replay_past_its_time_is_a_400(strict):
    resumed = constrained(AMBIGUOUS, [5, *[31230] * 400], resumed_tokens=400)
    with pytest.raises(RenderError, match="1 s of CPU time") as caught:
        engine_with(strict).add(resumed)
    assert caught.value.param == "structured_outputs"


def test_a_mask_past_its_time_ends_its_own_sequence_only(strict, alone):
    costly = constrained(AMBIGUOUS, max_tokens=200)
    failed, *others = run(engine_with(strict), costly, constrained(WORDS), FREE)
    assert (failed.error.status, failed.error.param) == (400, "structured_outputs")
    assert "0.05 s for one token" in failed.error.message
    assert [result.tokens for result in others] == [alone["words"], alone["free"]]


def test_the_largest_grammar_gives_way_when_all_together_take_too_much(text, alone):
    engine = engine_with(GrammarCompiler(text, SIZE, [2], BRIEF._replace(total_bytes=16 << 20)))
    cheap = engine.add(constrained(WORDS))
    with pytest.raises(Overloaded, match="grammars are out of memory"):
        engine.add(constrained(wide(1500)))
    assert drain(engine, [cheap])[0].tokens == alone["words"]


def test_sequences_share_a_process_unless_their_salts_differ(compiler, alone):
    engine = engine_with(compiler)
    settle()
    jobs = [engine.add(constrained(WORDS, seed=seed)) for seed in range(20)]
    assert len(processes()) == 1
    jobs.append(engine.add(constrained(WORDS, cache_salt="other")))
    assert len(processes()) == 2
    results = drain(engine, jobs)
    assert results[0].tokens == results[-1].tokens == alone["words"] != results[1].tokens
    settle()


def test_more_grammars_than_processes_take_turns(strict, alone):
    engine = engine_with(strict, max_num_seqs=2)
    jobs = [engine.add(constrained({"regex": f"[0-9]{{{400 + n}}}"})) for n in range(8)]
    wait_until(lambda: len(processes()) <= 3)
    assert [result.tokens for result in drain(engine, jobs)] == [alone["digits"]] * 8


def test_a_sequence_sits_out_until_its_mask_comes(compiler, alone):
    engine = engine_with(compiler)
    with stalled(engine, constrained(WORDS)) as (job, first, _):
        others = {engine.add(FREE): [], engine.add(constrained(DIGITS)): []}
        while engine.scheduler.waiting or engine.scheduler.running != [job]:
            for other, delta in engine.step():
                others[other] += delta.token_ids
        assert list(others.values()) == [alone["free"], alone["digits"]]
    assert first + drain(engine, [job])[0].tokens == alone["words"]


def test_a_stalled_sequence_gives_up_its_seat_and_then_goes_on(compiler, alone):
    now = [0.0]

    def clock():
        now[0] += 1
        return now[0]

    engine = engine_with(compiler, max_num_seqs=1, clock=clock)
    with stalled(engine, constrained(WORDS, prompt_logprobs=0)) as (job, first, _):
        other, tokens = engine.add(FREE), []
        for _ in range(9):
            tokens += [dict(outputs)[other].token_ids[0] for outputs in [engine.step()] if outputs]
        assert (tokens, engine.scheduler.preemptions) == (alone["free"], 1)
    assert first + drain(engine, [job])[0].tokens == alone["words"]


def test_aborting_a_stalled_sequence_kills_its_process(compiler):
    engine = engine_with(compiler)
    with stalled(engine, constrained(WORDS)) as (job, _, _):
        assert engine.step() == []
        engine.abort(job)
        settle()
    assert drain(engine, []) == []


async def test_a_client_that_leaves_kills_the_process_that_compiles_for_it(start, compiler):
    worker = await start(engine_with(compiler))
    settle()
    waiting = asyncio.create_task(worker.generate(constrained(wide(1500))))
    (process,) = await asyncio.to_thread(wait_until, processes)
    process.suspend()
    waiting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await waiting
    settle()


def test_sequences_go_on_after_the_fork_server_is_killed(compiler, alone):
    engine = engine_with(compiler)
    with stalled(engine, constrained(WORDS)) as (job, first, process):
        assert engine.step() == []
        process.parent().kill()
        wait_until(lambda: not is_running(process.pid))
    assert first + drain(engine, [job])[0].tokens == alone["words"]


def test_an_unused_process_serves_the_next_request_and_gives_way_to_another_grammar(
    text, alone, monkeypatch
):
    monkeypatch.setattr("render_serve.engine_worker.grammars.runner._SMALL_GRAMMAR_SECONDS", 1e9)
    limits = Limits(processes=1, idle_seconds=1e9)
    engine = engine_with(GrammarCompiler(text, SIZE, [2], limits))
    settle()
    run(engine, constrained(WORDS, seed=1))
    (kept,) = processes()
    assert run(engine, constrained(WORDS))[0].tokens == alone["words"]
    assert processes() == {kept}
    server = kept.parent()
    assert run(engine, constrained(DIGITS))[0].tokens == alone["digits"]
    wait_until(lambda: not is_running(kept.pid))
    server.kill()


async def test_a_grammar_in_own_syntax_is_used_if_it_compiles(start, compiler, smol):
    worker, portable = await start(engine_with(compiler)), StructuredOutputs(regex="2{40}")
    good, bad = (StructuredOutputs(grammar=f"start: {body}") for body in ("/1{40}/", "missing"))
    for own, shape, pattern, warnings in [
        (good, portable, "1+", ()),
        (good, None, "1+", ()),
        (bad, portable, "2+", ()),
        (bad, None, "(?s).*[^12].*", (NOT_STRICT,)),
    ]:
        stream = await worker.generate(request([5, 6], own_syntax=own, structured_outputs=shape))
        assert re.fullmatch(pattern, smol.tokenizer.decode(await tokens_of(stream)))
        assert stream.warnings == warnings


HOLDER = """
import sys
from render_serve.engine_worker.sampling.grammar import GrammarCompiler
from render_serve.protocol.engine import StructuredOutputs
compiler = GrammarCompiler(open(sys.argv[1]).read(), 49155, [2])
grammar = compiler.compile(StructuredOutputs(json_object=True))
print("llguidance" in sys.modules, flush=True)
sys.stdin.read()
"""


def test_the_processes_end_with_a_worker_that_is_killed():
    command = [sys.executable, "-c", HOLDER, model_folder(SMOL) / "tokenizer.json"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as holder:
        assert holder.stdout.readline() == b"False\n"
        server, child = psutil.Process(holder.pid).children(recursive=True)
        child.suspend()  # As if it were deep in native code.
        holder.kill()
    wait_until(lambda: not is_running(server.pid) and not is_running(child.pid))
