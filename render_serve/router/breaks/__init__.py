"""Why a conversation's next turn found less in the KV cache than its last one left there."""
