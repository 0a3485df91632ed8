"""A request may succeed and still report an error. A write that was published must not raise."""

import errno
import itertools
import os

import pytest

from tests.s3_servers import refusal
from tests.samples import keyed
from tests.store.places import Place, at, keys_of, wrap_requests, write_parts

A, B = keyed(0, 3), keyed(1, 2)


@pytest.mark.parametrize("code", [errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.ESTALE])
@at("local")
def test_every_rename_and_mkdir_may_report_the_error_of_its_repeat(place, monkeypatch, code):
    def repeated(original, code):
        def operation(*arguments, **options):
            original(*arguments, **options)
            raise OSError(code, os.strerror(code))

        return operation

    errors = {"rename": code, "replace": code, "mkdir": errno.EEXIST}
    for name, number in (errors | {"unlink": errno.ENOENT, "rmdir": errno.ENOENT}).items():
        monkeypatch.setattr(os, name, repeated(getattr(os, name), number))
    place.write(A), place.write(B), place.write(B, compute=False), place.store.compact()
    gone = place.store.vacuum(abandon=True)
    assert (gone.versions, gone.parts, gone.abandoned) == ((1, 2), 2, 1)
    assert (place.store.verify(), place.keys()) == (1, keys_of(A, B))
    assert list(place.files("writes")) == ["zarr.json"]


@pytest.mark.parametrize("lands", [False, True])
@at("local", "memory")
def test_an_append_with_any_one_failure_raises_only_if_it_is_not_published(place, lands):
    def failing(original):
        def operation(*arguments, **options):
            if next(calls) != step:
                return original(*arguments, **options)
            if lands:
                original(*arguments, **options)
            raise OSError(errno.EIO, "Input/output error")

        return operation

    for step in itertools.count():
        trial, calls, expected = place.beside(str(step)), itertools.count(), keys_of(A, B)
        trial.write(A)
        commit = write_parts(trial.write(B, compute=False))
        with pytest.MonkeyPatch.context() as patch:
            wrap_requests(patch, failing)
            for name in ("mkdir", "fsync", "rename", "unlink"):
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                commit()
            except OSError:
                expected = keys_of(A)
        assert trial.keys() == expected
        trial.lose("")
        if next(calls) <= step:
            break
    assert step > 5


def test_s3_may_lose_the_reply_to_each_conditional_write(bucket, s3_faults):
    def lose_reply(request, serve):
        if "If-None-Match" in request.headers and request.path not in seen:
            seen.add(request.path)
            serve()
            return refusal(500, "InternalError")
        return None

    seen, place = set(), Place(*bucket)
    s3_faults.append(lose_reply)
    place.write(A)
    assert any("/versions/" in path for path in seen)
    assert place.keys() == keys_of(A)


@at("memory")
def test_an_error_says_so_if_it_cannot_tell_whether_the_write_was_published(place, monkeypatch):
    def until_published(original):
        def request(*arguments, **options):
            if not place.fs.exists(f"{place.root}/versions/0000000001"):
                result = original(*arguments, **options)
                if not place.fs.exists(f"{place.root}/versions/0000000001"):
                    return result
            raise ConnectionError

        return request

    wrap_requests(monkeypatch, until_published)
    with pytest.raises(ConnectionError, match="may have been published as version 1"):
        place.write(A)
