import pytest

from render_serve.protocol.errors import SetupError
from render_serve.router.pool.discovery import Discovery, WorkerFile, resolve
from render_serve.router.router_options import RouterOptions, Target, parse_target


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("gpu:8000", Target("http://gpu:8000")),
        ("https://gpu/pool/v1/", Target("https://gpu/pool")),
        (
            "http://[::1]:1, engine=vllm,events=tcp://*:5557",
            Target("http://[::1]:1", engine="vllm", events="tcp://*:5557"),
        ),
    ],
)
def test_a_worker_is_a_url_and_settings(text, target):
    assert parse_target(text) == target


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((url, "not a URL") for url in ("", "ftp://a", "a:port", "http://a b", "http://é", "a?b")),
        ("http://user:secret@a", "--worker-api-key"),
        ("a:1,b:2", "not one of engine="),
        ("a,engine=tgi", "not one of the engines"),
        ("a,events=5557", "not an endpoint"),
    ],
)
def test_a_bad_worker_is_refused_with_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        parse_target(text)
    assert "secret" not in str(caught.value)


def test_a_router_needs_somewhere_to_look(tmp_path):
    with pytest.raises(SetupError, match="needs --worker"):
        Discovery(RouterOptions())
    with pytest.raises(SetupError, match="cannot read the worker file"):
        Discovery(RouterOptions(worker_file=str(tmp_path / "absent")))


async def test_each_address_is_a_worker_and_a_failed_lookup_changes_nothing(caplog):
    answers = [["10.0.0.1", "fd00::2"], TimeoutError(), TimeoutError(), [], [], [], []]
    now = 0

    async def lookup(host):
        assert host == "gpus"
        if isinstance(answer := answers.pop(0), OSError):
            raise answer
        return answer

    options = RouterOptions(worker_dns=(parse_target("gpus:81,digest=d"),))
    discovery = Discovery(options, lookup, lambda: now)
    found = [Target(url, digest="d") for url in ("http://10.0.0.1:81", "http://[fd00::2]:81")]
    assert [await discovery.targets() for _ in range(5)] == [found] * 5
    assert caplog.text.count("gpus has no addresses") == 1
    now = 61
    assert [await discovery.targets() for _ in range(2)] == [found, []]
    assert caplog.text.count("cannot resolve gpus: no answer in time") == 1


async def test_the_systems_resolver_is_used():
    assert await resolve("localhost") in (["127.0.0.1"], ["::1"])


BOTH = "a:8001\nb:8002\n"


@pytest.mark.parametrize(
    ("before", "after", "hosts", "warning"),
    [
        *((BOTH, text, "ab", "lists no worker") for text in ("", " \n\t\n", "# the fleet\n")),
        (BOTH, "\0" * 14, "ab", "line 1"),
        (BOTH, None, "ab", "cannot read"),
        *((BOTH, text, "ab", "mid-line") for text in ("a:8001\nb:80", "a:8001", "c:80")),
        (BOTH.strip(), "a:8001\nb:80", "ab", "mid-line"),
        (BOTH.strip(), "a:8001", "a", ""),
        (BOTH, BOTH + "c:8003", "abc", ""),
        (BOTH, "b:8002\n", "b", ""),
        (BOTH, "none  # for now", "", ""),
        ("", "", "", ""),
        ("", "a:8001", "a", ""),
    ],
)
async def test_a_half_written_file_removes_nothing(tmp_path, caplog, before, after, hosts, warning):
    path = tmp_path / "workers"
    path.write_text(before)
    discovery = Discovery(RouterOptions(worker_file=str(path)))
    await discovery.targets()
    path.unlink()
    if after is not None:
        path.write_text(after)
    for _ in range(3):
        targets = await discovery.targets()
    urls = {"a": "http://a:8001", "b": "http://b:8002", "c": "http://c:8003"}
    assert [target.url for target in targets] == [urls[host] for host in hosts]
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


def test_a_worker_file_can_be_read_by_itself(tmp_path):
    (path := tmp_path / "workers").write_text("# Two.\nhttp://127.0.0.1:1\nhttp://127.0.0.1:2\n")
    assert [target.url[-1] for target in WorkerFile(str(path)).targets] == ["1", "2"]
