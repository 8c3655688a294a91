"""From logits to tokens: penalties, grammars, random draws and logprobs."""
