"""The request, as the OpenAPI document shows it."""

from typing import Annotated, TypeAlias

from pydantic import Field

from render_serve.dialects.common_schema import ChoiceOptions, LogprobCount, PromptOptions, TokenId

Ids: TypeAlias = Annotated[list[TokenId], Field(min_length=1)]


class CompletionRequest(ChoiceOptions, PromptOptions):
    prompt: str | Ids | Annotated[list[str | Ids], Field(min_length=1)]
    max_tokens: int | None = Field(16, ge=0, le=2**31 - 1, description="0 needs echo.")
    logprobs: LogprobCount | None = None
