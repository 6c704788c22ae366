"""On Azurite, judged by Azure's own SDK and by adlfs."""

import os
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import tensorkeep
from benchmarks.azurite import ACCOUNT, KEY, connection_string
from benchmarks.meddler import Reply, lose_reply, relay, respond
from tensorkeep import filesystem as fs
from tests.support.internals import locate

pytestmark = pytest.mark.interop
LARGE = os.urandom(3 << 20)
EITHER_SIZE = pytest.mark.parametrize("data", [b"small", LARGE], ids=["whole", "blocks"])


def names_in(container):
    return sorted(container.list_blob_names())


def stored(container, name):
    return container.download_blob(name).readall()


def state(step):
    return {"w": np.full(300_000, step, np.float64), "frozen": np.arange(1000), "step": step}


def assert_is_state(loaded, step):
    np.testing.assert_equal(loaded, state(step))


def test_a_run_retires_and_resumes(top, container):
    assert tensorkeep.CheckpointManager(f"{top}/run").restore() is None
    with tensorkeep.CheckpointManager(f"{top}/run", keep_last=2, incremental=True) as manager:
        for step in range(4):
            manager.save_async(step, state(step))
    manager = tensorkeep.CheckpointManager(f"{top}/run".replace("az:", "abfss:"))
    assert manager.steps() == [2, 3]
    manager.restore(step=2, into=(restored := state(0)))
    assert_is_state(restored, 2)
    fs.rmtree(f"{top}/run")
    assert names_in(container) == []


def test_what_adlfs_wrote_through_the_bridge_opens(top, container, azurite):
    from adlfs import AzureBlobFileSystem

    from tests.support.internals import generic

    class Bridged(AzureBlobFileSystem):
        protocol = "adlfs"

    fs.register("adlfs", generic.table("adlfs", Bridged))
    tensorkeep.configure("adlfs", connection_string=connection_string(azurite))
    bridged = top.replace("az:", "adlfs:")
    tensorkeep.save(f"{bridged}/final", state(7))
    with tensorkeep.CheckpointManager(f"{bridged}/run", keep_last=1) as manager:
        manager.save(1, state(1))
    assert_is_state(tensorkeep.load(f"{top}/final"), 7)
    with tensorkeep.CheckpointManager(f"{top}/run", keep_last=1) as manager:
        manager.restore(into=(restored := state(0)))
        assert_is_state(restored, 1)
        manager.save(2, state(2))
        assert manager.steps() == [2]
    tensorkeep.save(f"{top}/final", state(8), overwrite=True)
    assert_is_state(tensorkeep.load(f"{bridged}/final"), 8)


@pytest.mark.parametrize("flag", ["is_directory", "hdi_isfolder", "Hdi_isfolder"])
@pytest.mark.parametrize("ending", ["", "/"])
def test_markers_of_other_tools_are_directories(top, container, flag, ending):
    for name in ("tree", "tree/empty", "tree/model"):
        container.upload_blob(name + ending, b"", metadata={flag: "true"})
    container.upload_blob("tree/nothing", b"", metadata={flag: "false"})
    assert next(fs.walk(f"{top}/tree"))[1:] == (["empty", "model"], ["nothing"])
    assert fs.isdir(f"{top}/tree/empty")
    for call in (fs.read_bytes, fs.remove):
        with pytest.raises(IsADirectoryError):
            call(f"{top}/tree/empty")
    tensorkeep.save(f"{top}/tree/model", {"step": 1})
    assert tensorkeep.load(f"{top}/tree/model") == {"step": 1}
    fs.rmtree(f"{top}/tree")
    assert names_in(container) == []


@pytest.mark.parametrize("refuses_slash", [True, False])
def test_directories_go_as_a_hierarchical_account_allows(top, container, proxy, refuses_slash):
    def hierarchical(exchange):
        name = exchange.path.partition(f"{container.container_name}/")[2]
        if name.endswith("/") and refuses_slash:
            exchange.answer(Reply(400, [("x-ms-error-code", "InvalidUri")]))
        elif "x-ms-delete-snapshots" in exchange.headers and not name.endswith("file"):
            exchange.answer(Reply(400, [("x-ms-error-code", "UnsupportedHeader")]))
        elif any(other.startswith(f"{name.rstrip('/')}/") for other in names_in(container)):
            exchange.answer(Reply(409, [("x-ms-error-code", "DirectoryIsNotEmpty")]))
        else:
            relay(exchange)

    for name in ("a", "a/b", "a/b/c"):
        fs.mkdir(f"{top}/{name}")
    fs.write_bytes(f"{top}/a/b/c/file", b"")
    proxy.on("DELETE", "", hierarchical)
    locate(f"{top}/a").delete_files(["b/c/"])  # As when a file arrives after the listing.
    assert len(names_in(container)) == 4
    fs.rmtree(f"{top}/a")
    assert names_in(container) == []


def test_blocks_that_another_tool_left_are_named_with_a_remedy(top, container):
    container.get_blob_client("file").stage_block("short", b"left")
    with pytest.raises(OSError, match=r"unfinished upload.*empty file"):
        fs.write_bytes(f"{top}/file", LARGE)
    fs.write_bytes(f"{top}/file", b"")
    fs.remove(f"{top}/file")
    fs.write_bytes(f"{top}/file", LARGE)
    assert stored(container, "file") == LARGE


def test_removing_a_tree_spares_a_file_of_the_same_name(top, container):
    for name in ("both", "both/inner"):
        container.upload_blob(name, b"")
    fs.rmtree(f"{top}/both")
    assert names_in(container) == ["both"]


@pytest.mark.parametrize("form", ["abfss://{c}@{host}", "abfs://{host}/{c}"])
@pytest.mark.parametrize("by_sas", [False, True])
def test_a_uri_may_name_the_account(container, azurite, form, by_sas):
    # A connection string with a SAS names the account only within its endpoint.
    with_sas = f"BlobEndpoint={azurite};SharedAccessSignature={sas_for(container, KEY)}"
    login = with_sas if by_sas else connection_string(azurite)
    ours, other = (
        form.format(c=container.container_name, host=f"{account}.dfs.core.windows.net")
        for account in (ACCOUNT, "other")
    )
    for uri in (ours, other):
        tensorkeep.configure(uri, connection_string=login)
    fs.write_bytes(f"{ours}/a/b", b"ours")
    with pytest.raises(ValueError, match="other"):
        fs.write_bytes(f"{other}/a/b", b"theirs")
    assert (fs.listdir(ours), stored(container, "a/b")) == (["a"], b"ours")


@pytest.mark.parametrize("name", ["a/../b", "./b", "\uf05c"])
def test_a_name_that_would_lead_elsewhere_is_refused(top, container, name):
    with pytest.raises(OSError, match="name"):
        fs.write_bytes(f"{top}/{name}", b"")
    assert names_in(container) == []


CALLS = (
    *(fs.exists, fs.read_bytes, fs.listdir, tensorkeep.load, lambda uri: list(fs.walk(uri))),
    lambda uri: tensorkeep.CheckpointManager(uri).restore(),
    lambda uri: fs.write_bytes(uri, b""),
)


def test_a_missing_container_is_no_missing_file(top, container):
    container.delete_container()
    for call in CALLS:
        with pytest.raises(OSError, match="container") as caught:
            call(f"{top}/run")
        assert not isinstance(caught.value, FileNotFoundError)
    with pytest.raises(OSError, match="container"):
        tensorkeep.CheckpointManager(top).restore()
    assert not fs.exists(top)


def sas_for(container, key):
    from azure.storage.blob import generate_container_sas

    expiry = datetime.now(UTC) + timedelta(hours=1)
    name = container.container_name
    return generate_container_sas(ACCOUNT, name, key, permission="racwdl", expiry=expiry)


@pytest.mark.parametrize("option", ["account_key", "sas_token", "anon"])
def test_a_wrong_credential_is_a_denial(top, container, azurite, monkeypatch, option):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(azurite))
    wrong = {"account_key": "d3Jvbmcga2V5", "sas_token": sas_for(container, "a2V5"), "anon": True}
    account = {"connection_string": None, "account_name": ACCOUNT, "endpoint": azurite}
    tensorkeep.configure(top, **account, **{option: wrong[option]})
    for call in CALLS:
        with pytest.raises(PermissionError) as caught:
            call(f"{top}/run")
        assert str(wrong[option])[-12:] not in str(caught.value)


def test_a_containers_sas_is_enough(top, container, azurite):
    login = f"BlobEndpoint={azurite};SharedAccessSignature=?{sas_for(container, KEY)}"
    tensorkeep.configure(top, connection_string=login)
    fs.write_bytes(f"{top}/a", LARGE)
    fs.rename(f"{top}/a", f"{top}/b")
    assert fs.isdir(top)
    assert (fs.listdir(top), stored(container, "b")) == (["b"], LARGE)


@EITHER_SIZE
def test_a_commit_whose_reply_was_lost_is_recognised(top, container, proxy, data):
    proxy.on("PUT", "blocklist" if data is LARGE else "", lose_reply, times=1)
    with fs.open(f"{top}/file", "xb") as file:
        file.write(data)
    assert (proxy.meddled, stored(container, "file")) == (1, data)


@EITHER_SIZE
def test_bytes_damaged_on_the_way_are_sent_again(top, container, proxy, data):
    def damage(exchange):
        exchange.answer(exchange.forward(exchange.receive()[::-1]))

    proxy.on("PUT", "", damage, times=1)
    fs.write_bytes(f"{top}/file", data)
    assert (proxy.meddled, stored(container, "file")) == (1, data)


def test_writers_of_one_name_never_mix_their_blocks(top, container):
    tensorkeep.configure(top, max_buffered=0)  # So that each write is staged before it returns.
    winner, loser = (fs.open(f"{top}/file", "xb") for _ in range(2))
    winner.write(LARGE)
    loser.write(LARGE[::-1])
    winner.close()
    with pytest.raises(FileExistsError):
        loser.close()
    assert stored(container, "file") == LARGE


@pytest.mark.parametrize("overwrite", [True, False])
def test_a_rival_that_discards_our_blocks(top, container, proxy, overwrite):
    def overtake(exchange):
        container.get_blob_client("file").commit_block_list([])
        relay(exchange)

    proxy.on("PUT", "blocklist", overtake, times=1)
    if overwrite:
        fs.write_bytes(f"{top}/file", LARGE)
    else:
        with pytest.raises(FileExistsError):
            fs.write_bytes(f"{top}/file", LARGE, overwrite=False)
    assert stored(container, "file") == (LARGE if overwrite else b"")


def test_a_copy_stays_on_the_server_and_keeps_metadata(top, container, proxy, monkeypatch):
    from azure.storage.blob import ContentSettings

    monkeypatch.setattr("tensorkeep.plugins.azure.writer._COPY_BLOCK", 1 << 20)
    metadata, kind = {"a_b": "1", "a1": "2", "Ab": "3"}, ContentSettings("text/x-ours")
    container.upload_blob("a b", LARGE, metadata=metadata, content_settings=kind)
    fs.copy(f"{top}/a b", f"{top}/copy")
    copy = container.get_blob_client("copy").get_blob_properties()
    assert stored(container, "copy") == LARGE
    assert copy.content_settings.content_type == "text/x-ours"
    assert metadata.items() <= copy.metadata.items()
    assert sum("x-ms-copy-source" in request.headers for request in proxy.requests) == 3
    assert not any("x-ms-range" in request.headers for request in proxy.requests)


def test_a_source_that_changes_during_a_copy_leaves_the_target(top, container, proxy):
    def replace(exchange):
        container.upload_blob("source", b"new", overwrite=True)
        relay(exchange)

    container.upload_blob("source", b"old")
    container.upload_blob("target", b"kept")
    proxy.on("PUT", "comp=block&", replace, times=1)
    with pytest.raises(fs.FileChangedError):
        fs.copy(f"{top}/source", f"{top}/target", overwrite=True)
    assert stored(container, "target") == b"kept"


def test_a_copy_that_the_service_may_not_read_goes_through_us(top, container, proxy):
    def refuse(exchange):
        exchange.answer(Reply(403, [("x-ms-error-code", "CannotVerifyCopySource")]))

    container.upload_blob("source", b"data")
    proxy.on("PUT", "comp=block&", refuse)
    fs.copy(f"{top}/source", f"{top}/target")
    assert (proxy.meddled, stored(container, "target")) == (1, b"data")


def test_a_gateway_speaks_for_no_blob(top, container, proxy):
    proxy.on("PUT", "", respond(200, "<html>Please log in</html>"), times=1)
    fs.write_bytes(f"{top}/file", b"data")
    assert stored(container, "file") == b"data"
    proxy.on("*", "", respond(404, "<html>No route</html>"))
    with pytest.raises(OSError, match="404"):
        fs.exists(f"{top}/other")
