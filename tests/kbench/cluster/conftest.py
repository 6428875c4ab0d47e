import contextlib
import json

import pytest


@pytest.fixture
def certificate(tmp_path, monkeypatch):
    """Configures Dask's TLS for every process that the test starts."""
    from distributed import Security

    made, folder = Security.temporary(), tmp_path / "dask"
    folder.mkdir()
    (folder / "cert.pem").write_text(made.tls_ca_file)
    (folder / "key.pem").write_text(made.tls_client_key)
    pair = {"cert": str(folder / "cert.pem"), "key": str(folder / "key.pem")}
    tls = {"ca-file": pair["cert"], "scheduler": pair, "worker": pair, "client": pair}
    settings = {"distributed": {"comm": {"require-encryption": True, "tls": tls}}}
    (folder / "tls.json").write_text(json.dumps(settings))
    monkeypatch.setenv("DASK_CONFIG", str(folder))


@pytest.fixture
def cluster(toy, tmp_path, two_cores, certificate):
    """A scheduler with no worker yet."""
    from tests.kbench.cluster.processes import Cluster

    with contextlib.closing(Cluster(tmp_path / "cluster", toy.environ())) as started:
        started.start()
        yield started
