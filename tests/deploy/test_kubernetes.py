"""The manifests fit the Kubernetes schemas and our command line. No cluster is involved."""

import re
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from render_serve.cli.added_models import model_specs
from render_serve.cli.main import root
from tests.support.data import ROOT

BASE = ROOT / "deploy" / "kubernetes"
VARIANTS = ("fleet", "vllm", "two-models")
OLDEST_KUBERNETES = "1.30"


def read(path):
    return list(yaml.safe_load_all(path.read_text()))


def resources(folder):
    """What Kustomize would gather. These variants patch nothing."""
    (kustomization,) = read(folder / "kustomization.yaml")
    paths = [folder / name for name in kustomization["resources"]]
    return [item for path in paths for item in (resources(path) if path.is_dir() else read(path))]


def settings(variant):
    (generator,) = read(BASE / variant / "kustomization.yaml")[0]["configMapGenerator"]
    return generator["name"], dict(literal.split("=", 1) for literal in generator["literals"])


def named(variant, kind, name):
    items = resources(BASE / variant)
    return next(i for i in items if (i["kind"], i["metadata"]["name"]) == (kind, name))


def pod(variant, name):
    return named(variant, "Deployment", name)["spec"]["template"]


def worker_deployments(variant):
    items = (item for item in resources(BASE / variant) if item["kind"] == "Deployment")
    return [item["spec"] for item in items if item["metadata"]["name"].startswith("workers")]


def expand(args, variables):
    return [re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], arg) for arg in args]


def sidecar():
    return read(BASE / "sidecar" / "sidecar.yaml")[0]


def validate(resource):
    kubernetes_validate.validate(resource, OLDEST_KUBERNETES, strict=True)


def parse(container, variant, monkeypatch):
    """The container's settings, as our real command line reads them."""
    source, variables = settings(variant)
    assert container["envFrom"] == [{"configMapRef": {"name": source}}]
    variables |= {entry["name"]: "from-a-secret" for entry in container["env"]}
    name, *args = expand(container["args"], variables)
    command = root.get_command(None, name)
    ours = {variable for variable in variables if variable.startswith("RENDER_SERVE_")}
    assert ours <= {parameter.envvar for parameter in command.params}
    with monkeypatch.context() as patch:
        for variable in ours:
            patch.setenv(variable, variables[variable])
        return command.make_context(name, args).params


def test_every_resource_fits_its_schema():
    distinct = {str(item): item for variant in VARIANTS for item in resources(BASE / variant)}
    for item in distinct.values():
        validate(item)
    patch = sidecar()
    patch["spec"]["selector"] = {}
    patch["spec"]["template"]["spec"]["containers"] = [{"name": "gateway"}]
    validate(patch)
    patch["spec"]["template"]["spec"]["initContainers"][0]["restartPolcy"] = "Always"
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(patch)


@pytest.mark.parametrize(
    ("variant", "name"),
    [("fleet", "workers"), *((v, name) for v in VARIANTS for name in ("render", "router"))],
)
def test_our_containers_are_started_rightly(variant, name, monkeypatch):
    spec = pod(variant, name)["spec"]
    (container,) = spec["containers"]
    values = parse(container, variant, monkeypatch)
    assert values["host"] == "0.0.0.0"
    assert {"name": "http", "containerPort": values["port"]} in container["ports"]
    assert (values["api_key"] is None) == (name == "render")
    assert container["livenessProbe"]["httpGet"]["path"] == "/health"
    assert container["readinessProbe"]["httpGet"]["path"] == "/ready"
    pause = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert spec["terminationGracePeriodSeconds"] > pause + values["drain_timeout"]
    assert spec["enableServiceLinks"] is False


def test_a_gpu_worker_never_falls_back_to_slow_kernels(monkeypatch):
    (container,) = pod("fleet", "workers")["spec"]["containers"]
    assert parse(container, "fleet", monkeypatch)["kernels"] == "triton"


def test_the_sidecar_is_probed_where_it_listens(monkeypatch):
    (container,) = sidecar()["spec"]["template"]["spec"]["initContainers"]
    values = parse(container, "sidecar", monkeypatch)
    for probe, path in (("startupProbe", "/ready"), ("livenessProbe", "/health")):
        code = container[probe]["exec"]["command"][-1]
        compile(code, probe, "exec")
        assert f'"http://{values["host"]}:{values["port"]}{path}"' in code


@pytest.mark.parametrize("variant", VARIANTS)
def test_routers_find_the_workers_and_only_they_reach_the_events(variant, monkeypatch):
    router = pod(variant, "router")
    (target,) = parse(router["spec"]["containers"][0], variant, monkeypatch)["worker_dns"]
    service = named(variant, "Service", "workers")["spec"]
    policy = named(variant, "NetworkPolicy", "workers")["spec"]
    assert (target.url, service["clusterIP"]) == ("http://workers:8000", "None")
    assert policy["podSelector"]["matchLabels"] == service["selector"]
    assert not service["selector"].items() <= router["metadata"]["labels"].items()

    pods = [deployment["template"] for deployment in worker_deployments(variant)]
    assert pods
    for workers in pods:
        assert service["selector"].items() <= workers["metadata"]["labels"].items()
        event_ports = re.findall(r"tcp://\*:(\d+)", str(workers["spec"]["containers"][0]["args"]))
        assert len(event_ports) == 2
        for port in map(int, event_ports):
            rules = [r for r in policy["ingress"] if port in [p["port"] for p in r["ports"]]]
            sources = [source for rule in rules for source in rule["from"]]
            assert sources == [{"podSelector": {"matchLabels": router["metadata"]["labels"]}}]


@pytest.mark.parametrize("name", ["render", "router"])
def test_each_of_two_models_is_rendered_at_the_commit_that_its_workers_load(name, monkeypatch):
    values = parse(pod("two-models", name)["spec"]["containers"][0], "two-models", monkeypatch)
    first, second = specs = model_specs(values["model"], values)
    assert first.options.max_model_len == second.options.max_model_len
    deployments = worker_deployments("two-models")
    for spec, deployment in zip(specs, deployments, strict=True):
        (container,) = deployment["template"]["spec"]["containers"]
        args = expand(container["args"], settings("two-models")[1])
        assert args[1:3] == [spec.names[0], f"--revision={spec.options.revision}"]
        labels = deployment["template"]["metadata"]["labels"].items()
        owners = [d for d in deployments if d["selector"]["matchLabels"].items() <= labels]
        assert owners == [deployment]


def test_the_images_copy_files_that_exist():
    for dockerfile in (ROOT / "deploy").glob("Dockerfile.*"):
        copied = re.findall(r"^COPY (.+) \S+$", dockerfile.read_text(), re.MULTILINE)
        assert copied
        assert all((ROOT / name).exists() for name in " ".join(copied).split())


def build(folder):
    if shutil.which("kustomize") is None:
        pytest.skip("kustomize is not on PATH")
    result = subprocess.run(["kustomize", "build", folder], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    items = list(yaml.safe_load_all(result.stdout))
    for item in items:
        validate(item)
    return items


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_kustomize_builds_each_variant(variant):
    assert len(build(BASE / variant)) == len(resources(BASE / variant)) + 1  # The ConfigMap.


@pytest.mark.slow
def test_kustomize_adds_the_sidecar_to_a_labelled_deployment(tmp_path):
    shutil.copytree(BASE / "sidecar", tmp_path / "sidecar")
    gateway = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "gateway", "labels": {"render-serve/sidecar": "true"}},
        "spec": {"selector": {}, "template": {"spec": {"containers": [{"name": "gateway"}]}}},
    }
    (tmp_path / "gateway.yaml").write_text(yaml.safe_dump(gateway))
    (tmp_path / "kustomization.yaml").write_text("resources: [gateway.yaml]\ncomponents: [sidecar]")
    settings_map, deployment = build(tmp_path)
    (added,) = deployment["spec"]["template"]["spec"]["initContainers"]
    assert deployment["metadata"]["name"] == "gateway"
    assert added["envFrom"][0]["configMapRef"]["name"] == settings_map["metadata"]["name"]
