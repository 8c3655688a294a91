import pytest

from render_serve.protocol.errors import SetupError
from render_serve.router.discovery import Discovery, resolve
from render_serve.router.options import RouterOptions
from render_serve.router.targets import Target, parse_target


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
    answers = [["10.0.0.1", "fd00::2"], TimeoutError(), TimeoutError(), [], []]

    async def lookup(host):
        assert host == "gpus"
        if isinstance(answer := answers.pop(0), OSError):
            raise answer
        return answer

    discovery = Discovery(RouterOptions(worker_dns=(parse_target("gpus:81,digest=d"),)), lookup)
    found = [Target(url, digest="d") for url in ("http://10.0.0.1:81", "http://[fd00::2]:81")]
    assert [await discovery.targets() for _ in range(5)] == [*[found] * 4, []]
    assert caplog.text.count("cannot resolve gpus: no answer in time") == 1


async def test_the_systems_resolver_is_used():
    assert await resolve("localhost") in (["127.0.0.1"], ["::1"])
