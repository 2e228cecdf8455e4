"""Workers answer health checks early, and their deaths are logged."""

import subprocess
import sys
from unittest.mock import Mock

from uvicorn.supervisors import multiprocess

from limner.server import workers


def test_worker_configuration_imports_no_heavy_library():
    program = "import sys, limner.server.workers; print({'fastapi', 'pyarrow', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_each_dead_worker_is_logged_and_replaced(monkeypatch):
    monkeypatch.setattr(multiprocess, "SIGNALS", {})
    monkeypatch.setattr(multiprocess, "Process", lambda *_: Mock(pid=7, exitcode=-9, is_alive=Mock(return_value=False)))
    monkeypatch.setattr(workers, "service_logger", Mock())
    supervisor = workers.WorkerSupervisor(Mock(workers=1), sockets=[])
    supervisor.init_processes()
    supervisor.keep_subprocess_alive()
    supervisor.keep_subprocess_alive()
    assert [call.args[1:] for call in workers.service_logger.error.call_args_list] == [(7, -9, 1), (7, -9, 2)]
