"""uvicorn's process supervisor, patched to detect a dead worker immediately."""

from uvicorn.supervisors import Multiprocess


class WorkerSupervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        # uvicorn keeps the workers' pipe ends open in the parent. A worker that died during a ping
        # would then appear hung, and be replaced only after the health check timeout.
        for process in self.processes:
            process.child_conn.close()
        super().keep_subprocess_alive()
