"""Makes records, and reads them in the plainest way that docs/record-format.md allows."""

import json

import numpy as np

from render_serve.protocol.engine import Logprob, PositionLogprobs, SamplingParams, TokenRequest
from render_serve.protocol.reply import Step
from render_serve.protocol.rollout import Rollout
from render_serve.router.rollouts.recorder import Recorder


def rollout(prompt, sampled, reply_id="r", logprobs=None, choice=0, weights="w", **request):
    request = {"model": "m", "fingerprint": "f", "sampling": SamplingParams(), **request}
    pairs = zip(sampled, logprobs or (), strict=False)
    positions = [PositionLogprobs(Logprob(token, value, 1), ()) for token, value in pairs]
    return Rollout(
        reply_id=reply_id,
        request=TokenRequest(request_id="s", token_ids=np.array(prompt, np.uint32), **request),
        output=Step(choice, [], sampled, positions or None, "stop"),
        weights=weights,
    )


async def record(directory, rollouts):
    recorder = Recorder(directory)
    recorder.start()
    for each in rollouts:
        recorder.record(each)
    await recorder.stop()
    return recorder


def files_in(directory):
    return sorted(directory.glob("rollouts-*.jsonl"))


def plain_lines(directory):
    """Each line, with its whole `prompt` and `sequence`, in the page's order."""
    lines = []
    for path in files_in(directory):
        sequences = {None: []}
        for line in map(json.loads, path.read_bytes().splitlines()):
            assert line["version"] == 1
            line["prompt"] = sequences[line["base"]][: line["base_tokens"]] + line["prompt_ids"]
            line["sequence"] = sequences[line["id"]] = line["prompt"] + line["sampled_ids"]
            lines.append(line)
    return sorted(lines, key=lambda line: (line["time"], line["id"]))


def plain_samples(directory):
    """Shares no code with `read_samples`, and compares every pair of lines."""
    lines, parents = plain_lines(directory), {}
    for i, line in enumerate(lines):
        starts = [
            j
            for j, other in enumerate(lines)
            if all(other[key] == line[key] for key in ("tenant", "model", "adapter"))
            and line["prompt"][: len(other["sequence"])] == other["sequence"]
            and [
                image for image in line.get("images", []) if image["start"] < len(other["sequence"])
            ]
            == other.get("images", [])
        ]
        if not starts:
            continue
        longest = max(len(lines[j]["sequence"]) for j in starts)
        equal = [j for j in starts if len(lines[j]["sequence"]) == longest]
        same_reply = [p for k, p in parents.items() if lines[k]["reply_id"] == line["reply_id"]]
        earlier = [j for j in equal if j < i]
        free = [j for j in earlier if j not in parents.values()]
        parents[i] = ([p for p in same_reply if p in equal] or free or earlier or equal[:1])[-1]
    chains = [[i] for i in range(len(lines)) if i not in parents.values()]
    for chain in chains:
        while chain[0] in parents:
            chain.insert(0, parents[chain[0]])
    samples = []
    for number, chain in enumerate(chains):
        ids = lines[chain[-1]]["sequence"]
        mask, logprobs, turns = [0] * len(ids), [0.0] * len(ids), []
        for i in chain:
            line = lines[i]
            start, end = len(line["prompt"]), len(line["sequence"])
            in_mask = not any(i in later for later in chains[number + 1 :])
            mask[start:end] = [int(in_mask)] * (end - start)
            logprobs[start:end] = line["logprobs"] or logprobs[start:end]
            keys = "id reply_id choice time finish_reason sampling logprobs_mode " + _SERVED_BY
            turns.append({"start": start, "end": end, "in_mask": in_mask, **_copy(line, keys)})
        samples.append(
            {
                **_copy(lines[chain[-1]], "id reply_id choice tenant model adapter " + _SERVED_BY),
                "mixed_weights": len({(t["weights"], t["adapter_weights"]) for t in turns}) > 1,
                "has_logprobs": all(turn["logprobs_mode"] for turn in turns),
                "image_hashes": " ".join(i["sha256"] for i in lines[chain[-1]].get("images", [])),
                "turns": turns,
                "token_ids": ids,
                "assistant_tokens_mask": mask,
                "logprobs": logprobs,
            }
        )
    return samples


_SERVED_BY = "fingerprint weights adapter_weights"


def _copy(line, keys):
    return {key: "" if line[key] is None else line[key] for key in keys.split()}
