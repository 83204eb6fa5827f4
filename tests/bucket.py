"""Checkpoints on an emulated gs:// bucket. It runs only where there is no network but loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
from unittest import mock

assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
HOST = "127.0.0.1:9023"
os.environ.update(
    dict.fromkeys(["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], f"http://{HOST}"),
    **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], HOST),
    **dict.fromkeys(["FSSPEC_GCS_TOKEN", "FSSPEC_GS_TOKEN"], "anon"),
    TENSORSTORE_GCS_BACKEND="gcs",
    TENSORSTORE_GCS_HTTP_VERSION="v1",
    GOOGLE_AUTH_TOKEN_FOR_TESTING="dummy",
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
)

from etils import epath
from gcp_storage_emulator.server import create_server
from orbax.checkpoint._src.path import gcs_utils

from helpers import TESTS, OddEngine, configure_jax, make_batches, make_engine, snapshot, train
from maxengine import Checkpoints, History
from maxengine._checkpoint.store import Store

gcs_utils._get_bucket_info = lambda name: gcs_utils._BucketInfo()  # It would ask Google.
RUN = epath.Path("gs://bucket/run")


def fit(until_step):
    engine, checkpoints = make_engine(), Checkpoints(str(RUN), every=2, keep=2)
    options = {"until_step": until_step, "checkpoints": checkpoints, "progress": False}
    return engine, engine.fit(make_batches(12), **options)


def restored_step():
    (engine := make_engine()).restore(RUN)
    return int(engine.step[...])


def die_before_the_manifest(*_):
    Store.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    fit(12)


def outage():
    """Reading fails from just after a commit, and gcsfs's `exists` then answers False."""
    engine, run, commit = make_engine(), "gs://bucket/outage", Store.commit
    failure = mock.patch("gcsfs.GCSFileSystem._call", side_effect=ConnectionError("503"))
    with mock.patch.object(Store, "commit", lambda *args: (commit(*args), failure.start())):
        engine.save(run, keep=1)
        engine.wait()
    try:
        make_engine().restore(run, missing_ok=True)
    except ConnectionError:
        failure.stop()
        return {"after_an_outage": sorted(Store(run).steps())}
    return {}


def reads_of_a_save():
    engine, counts, is_ours = make_engine(), [], Store._is_checkpoint
    for step in range(6):
        engine.step[...] = step
        with mock.patch.object(Store, "_is_checkpoint", autospec=True, side_effect=is_ours) as spy:
            engine.save("gs://bucket/many")
            engine.wait()
        counts.append(spy.call_count)
    return {"reads_grow": counts[5] > counts[2]}


def main(*_):
    server = create_server("127.0.0.1", 9023, in_memory=True, default_bucket="bucket")
    server.start()
    try:
        (RUN / "6" / "config.json").write_text("{}")
        fit(8)
        result = {"rotated": sorted(Store(RUN).steps())}
        assert subprocess.run([sys.executable, __file__, "die"]).returncode == -signal.SIGKILL
        result["after_the_kill"] = restored_step()
        assert list((RUN / "10").iterdir())
        (engine, history), plain = fit(12), make_engine()
        train(plain, make_batches(12))
        states = snapshot(engine), snapshot(plain)
        result["resumed"] = history["step"].tolist()
        result["bit_equal"] = all((x == states[1][key]).all() for key, x in states[0].items())
        result["record"] = History.load(RUN)["step"].tolist()
        for extra in "first", "again":
            engine.save("gs://bucket/twice", extra=extra)
        assert make_engine().restore("gs://bucket/twice") == "again"
        assert len(list(epath.Path("gs://bucket/twice/12").iterdir())) == 2
        objects = [
            step.name if (step / "manifest.json").exists() else f"{step.name}/{entry.name}"
            for step in RUN.iterdir()
            if step.name != "record"
            for entry in step.iterdir()
        ]
        result["objects"] = sorted(set(objects))
        result["arrays_of_step_12"] = len(list((RUN / "12").iterdir())) - 1
        assert len(list((RUN / "10").iterdir())) == 2  # The killed save's arrays are gone.
        next(path for path in (RUN / "12").iterdir() if path.name != "manifest.json").rmtree()
        result["fallback"] = restored_step()
        assert len(fit(12)[1]) == 12 and (RUN / "12.damaged" / "manifest.json").exists()
        fixture, copy = TESTS / "data" / "checkpoint_v1", epath.Path("gs://bucket/old")
        for file in (path for path in fixture.rglob("*") if path.is_file()):
            (copy / file.relative_to(fixture)).write_bytes(file.read_bytes())
        result["format_1"] = OddEngine(2).restore(copy)
        result |= outage() | reads_of_a_save()
        print("Result:", json.dumps(result))
    finally:
        server.stop()


if __name__ == "__main__":
    configure_jax(devices=1)
    {"main": main, "die": die_before_the_manifest}[sys.argv[1]](*sys.argv[2:])
