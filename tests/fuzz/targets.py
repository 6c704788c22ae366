"""Every target: a function of `Choices` that raises on a finding, and says if it took the input."""

from tests.fuzz import disk_tier, folders, ours, pickles, replies, texts, theirs, trainers

TARGETS = {
    target.__name__: target
    for target in (
        *(ours.native, ours.codecs, ours.chains, ours.frame, ours.single_file, ours.run_index),
        *(disk_tier.disk_blocks, disk_tier.disk_records),
        *(theirs.safetensors, theirs.huggingface, theirs.export_note),
        *(theirs.bundle, theirs.bundle_entry),
        *(theirs.numpy_file, theirs.numpy_archive, pickles.torch_archive, pickles.torch_sequence),
        *(folders.dcp, folders.orbax, trainers.trainer_state, trainers.trainer_position),
        *(texts.uri, texts.glob, texts.selection, texts.amounts),
        *(texts.config_file, texts.variables, texts.connection_string),
        *(replies.gcs_replies, replies.s3_replies, replies.azure_replies, replies.web_replies),
    )
}
