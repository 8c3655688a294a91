import numpy as np

from render_serve.fingerprint.blocks import block_hashes, root_hash

IDS = np.arange(14, dtype=np.uint32)


def test_a_chain_can_be_continued_from_its_parent():
    whole = block_hashes(IDS, 4, root_hash(None))
    assert len(whole) == 3
    assert block_hashes(IDS[4:], 4, whole[0]) == whole[1:]


def test_a_salt_changes_every_block():
    assert not set(block_hashes(IDS, 4, root_hash("a"))) & set(
        block_hashes(IDS, 4, root_hash(None))
    )
