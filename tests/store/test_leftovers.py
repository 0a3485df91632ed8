"""A vacuum removes all that a killed writer leaves, or says that it may not."""

import errno
import itertools
import os
import re
from pathlib import Path

import pytest

import distrag as dr
from distrag.cli import main
from distrag.store import Write
from tests.s3_servers import refusal
from tests.samples import keyed
from tests.store.places import Place, at, keys_of, killed_at, write_parts

A, B = keyed(0, 3), keyed(1, 2)


def assert_tidy(place):
    """Check that nothing is left but groups, manifests, and the parts of the latest version."""
    allowed = r"((parts|writes|names(/\w+)*|(versions|backups)(/\d+(/published)?)?)/)?zarr\.json"
    manifests = b"".join(place.files("versions").values()).decode()
    for name in place.files():
        is_needed = name.startswith("parts/") and name.split("/")[1] in manifests
        assert is_needed or re.fullmatch(allowed, name), name
    assert not list(Path().rglob(".distrag-*"))


@at("local", "looking", "memory")
def test_a_first_write_that_is_killed_at_any_step_can_be_vacuumed(place):
    for step in itertools.count(1, 4 if place.url.startswith("looking") else 1):
        trial = place.beside(f"{step}.zarr")
        with killed_at(step) as kills:
            trial.write(A, "w-")
        if not kills:
            break
        if not trial.fs.exists(trial.root):
            continue
        is_published = bool(trial.files("versions/0000000001"))
        assert trial.store.vacuum().parts == 0
        trial.store.vacuum(abandon=True)
        assert_tidy(trial)
        if not is_published:
            with pytest.raises((FileNotFoundError, ValueError), match=r"no version|other file"):
                trial.open()
            trial.write(A, ("w-", "w", "a")[step % 3])
        assert (trial.keys(), trial.store.verify()) == (keys_of(A), 1)
        trial.lose("")
    assert step > 15


def test_the_command_vacuums_a_store_without_a_version(capsys):
    write_parts(Place("s.zarr", {}).write(A, "w-", compute=False))
    main(["vacuum", "s.zarr", "--abandon"])
    assert "1 unfinished write(s) and 1 part(s)" in capsys.readouterr().out


@at("local")
def test_a_first_write_that_is_abandoned_at_the_last_moment_publishes_nothing(place, monkeypatch):
    def vacuum_first(source, target):
        if "/versions/0" in str(target):
            monkeypatch.setattr(os, "rename", rename)
            place.store.vacuum(abandon=True)
        rename(source, target)

    rename = os.rename
    monkeypatch.setattr(os, "rename", vacuum_first)
    with pytest.raises(FileNotFoundError, match="abandons unfinished writes"):
        place.write(A)
    for look in (place.open, place.store.versions, place.store.verify, place.store.compact):
        with pytest.raises(FileNotFoundError, match="no write to it has finished"):
            look()


@at("local")
def test_an_append_to_a_store_whose_first_write_was_abandoned_keeps_its_columns(place):
    place.write(A, compute=False), place.store.vacuum(abandon=True)
    m = dr.CSR.random((3, 2), 0.5, seed=0).with_col_attrs(gene=["a", "b"])
    assert dr.from_csr(m).to_zarr(place.url, mode="a").col_attrs["gene"].tolist() == ["a", "b"]


@at("local")
def test_a_vacuum_that_is_killed_at_any_step_leaves_nothing_to_the_next(place):
    place.write(B), place.write(A, "w"), place.write(B, compute=False)
    for step in itertools.count():
        (trial := place.beside(f"{step}.zarr")).put(place.files())
        with killed_at(step) as kills:
            trial.store.vacuum(abandon=True)
        if not kills:
            break
        trial.store.verify(), trial.store.vacuum(abandon=True)
        assert_tidy(trial)
        assert trial.keys() == keys_of(A)
        trial.lose("")
    assert step > 15


def test_a_folder_that_is_no_store_is_not_vacuumed():
    Path("notes").mkdir(), Path("notes/thesis.tex").write_text("precious")
    with pytest.raises(ValueError, match="some other file or folder"):
        dr.Store("notes")
    with pytest.raises(FileNotFoundError, match="nothing is there"):
        dr.Store("nowhere")


@pytest.mark.parametrize("in_bulk", ["refused", "refused for each key"])
def test_a_vacuum_that_may_not_delete_on_s3_raises(bucket, s3_faults, in_bulk):
    def deny(request, serve):
        if "delete" in request.args and in_bulk == "refused for each key":
            response = refusal(200, "AccessDenied")
            response.data = b"<DeleteResult>" + response.data + b"</DeleteResult>"
            return response
        is_a_delete = request.method == "DELETE" or "delete" in request.args
        return refusal(403, "AccessDenied") if is_a_delete else None

    (place := Place(*bucket)).write(A)
    s3_faults.append(deny)
    place.write(B, "w")  # which needs no delete to succeed
    with pytest.raises(PermissionError, match=r"not allowed to delete s3://.*/parts/"):
        place.store.vacuum()
    s3_faults.clear()
    assert place.store.vacuum(abandon=True).parts == 1
    assert_tidy(place)


@pytest.mark.parametrize(("call", "code"), [("unlink", errno.EACCES), ("rmdir", errno.EPERM)])
@at("local")
def test_a_vacuum_that_may_not_delete_in_a_folder_raises(place, monkeypatch, call, code):
    def deny(path, **options):
        if "/parts/" in str(path):
            raise OSError(code, os.strerror(code), path)
        original(path, **options)

    place.write(A), place.write(B, "w")
    original = getattr(os, call)
    monkeypatch.setattr(os, call, deny)
    with pytest.raises(PermissionError, match=r"not allowed to delete .*/parts/"):
        place.store.vacuum()
    assert place.keys() == keys_of(B)


@at("moto", "seaweedfs")
def test_open_uploads_end_with_their_write_and_no_others_do(place):
    def upload(key):
        place.fs.call_s3("create_multipart_upload", Bucket=bucket, Key=key)
        return key

    def open_uploads():
        return {entry["Key"] for entry in place.fs.list_multipart_uploads(bucket)}

    bucket = place.root.partition("/")[0]
    shards = [
        f"parts/{Write.begin(place.folder, mode, A.schema, token='', partitions=1).record.id}"
        "-0123456789abcdef/values/c.0"
        for mode in ("a", "w")
    ]
    live, _outrun = (upload(f"s.zarr/{shard}") for shard in shards)
    others = {upload(f"{root}/{shards[1]}") for root in ("s.zarr2", "s.zarr/inner.zarr", "t.zarr")}
    place.write(A)
    place.store.vacuum(abandon=True, dry_run=True), place.store.vacuum()
    assert open_uploads() == {live, *others}
    upload("s.zarr/versions/0000000002/zarr.json")
    place.store.vacuum(abandon=True)
    assert open_uploads() == others


def test_uploads_are_found_on_every_page_of_the_listing(bucket, s3_faults):
    def one_on_each_page(request, serve):
        page, response = int(request.args.get("key-marker", 0)), serve()
        response.data = f"""<ListMultipartUploadsResult>
            <IsTruncated>{str(page < 2).lower()}</IsTruncated>
            <NextKeyMarker>{page + 1}</NextKeyMarker><NextUploadIdMarker>id</NextUploadIdMarker>
            <Upload><Key>s.zarr/{page}</Key><UploadId>id</UploadId></Upload>
        </ListMultipartUploadsResult>"""
        return response

    s3_faults.append(one_on_each_page)
    assert [key for key, _ in Place(*bucket).folder.uploads()] == ["0", "1", "2"]


def test_abandoning_raises_if_uploads_may_not_be_listed(bucket, s3_faults):
    (place := Place(*bucket)).write(A)
    s3_faults.append(lambda request, _: "uploads" in request.args and refusal(403, "AccessDenied"))
    place.store.vacuum()
    with pytest.raises(PermissionError, match="not allowed to list the unfinished multipart"):
        place.store.vacuum(abandon=True)
