"""Gives generated bodies what their schema cannot demand, so that they pass the first check."""

import schemathesis

MODEL_NAME = "tiny"
GENERATED = {"choices": [{"token_ids": [5, 6], "finish_reason": "stop"}]}
NEEDS = {
    "/inference/v1/generate": {"token_ids": [5, 6]},
    "/kv_cache/truncate": {"token_ids_b64": "BQAAAA==", "keep": 0},
    "/tokenize": {"prompt": "a"},
    "/v1/chat/completions/derender": {"generate_response": GENERATED},
    "/v1/completions": {"prompt": "a"},
    "/v1/completions/derender": {"generate_responses": [GENERATED]},
    "/v1/completions/render": {"prompt": "a"},
    "/v1/responses": {"input": "a"},
    "/v1/responses/render": {"input": "a"},
}
ALTERNATIVES = ("messages", "token_ids_b64", "generate_chunk")


@schemathesis.hook
def before_call(context, case, kwargs):
    # About half of the names stay as generated, for the 404.
    if case.operation.path == "/v1/models/{name}" and len(str(case.path_parameters["name"])) % 2:
        case.path_parameters = {"name": MODEL_NAME}
    if not isinstance(case.body, dict):
        return
    body = dict(case.body)
    if isinstance(body.get("model"), str):
        del body["model"]  # Any name but ours is a 404.
    if not any(body.get(name) for name in ALTERNATIVES):
        needs = NEEDS.get(case.operation.path, {})
        body |= {name: value for name, value in needs.items() if body.get(name) in (None, "")}
    case.body = body
