"""One Spark job that scores rows into pieces, while the driver commits them. See Pass.java."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from pyspark.sql import DataFrame

from spark_gpu_bind import logs
from spark_gpu_bind.driver.jobs import own_error_in
from spark_gpu_bind.errors import DataError, ScoringError, SettingError
from spark_gpu_bind.spark.java import without_java_trace
from spark_gpu_bind.writing.driver import unique_name
from spark_gpu_bind.writing.output import Output
from spark_gpu_bind.writing.workspace import Workspace

log = logs.logger(__name__)
_POLL_SECONDS = 0.25


def failure(text: str) -> Exception:
    return own_error_in(RuntimeError(text)) or ScoringError(
        f"{without_java_trace(text)}\nWhat was committed is kept. Once the cause is mended, run "
        "the same call again."
    )


class Pass:
    def __init__(self, output: Output, workspace: Workspace, commit_seconds: float) -> None:
        self._output, self._workspace, self._seconds = output, workspace, commit_seconds
        self._driver, self._name = output.driver, unique_name()
        self._folder = workspace.new_folder(output.kind_of_pieces)
        self._given: set[str] = set()
        self.rows = self.errors = 0  # those given to the output
        self.lost = ""  # why the last task failed that had kept rows

    def run(self, todo: DataFrame, show: Callable[[int, int], None]) -> None:
        function = self._output.function
        self._driver.write(f"{self._folder}/started", b"")  # tasks look for the folder
        with self._driver.view(function.flagged(todo)) as view:
            self._driver.ask(
                "start",
                view=view,
                input=function.input_name,
                key=function.key.names,
                name=self._name,
                tag=self._workspace.tag,
                description=f"write_resumable to {self._output.name}",
                folder=self._folder,
                commit_millis=max(round(self._seconds * 1000), 1),
                gives_way=self._output.commits_by_job,
            )
            committer = ThreadPoolExecutor(1)
            try:
                self._watch(committer, show)
            except BaseException:
                with contextlib.suppress(Exception):  # it must not hide the cause
                    self._end(committer)
                raise
            self._end(committer)

    def _watch(self, committer: ThreadPoolExecutor, show: Callable[[int, int], None]) -> None:
        interval = self._seconds if self._output.commits_by_job else self._seconds / 4
        commit: Future[None] = committer.submit(lambda: None)
        due, pause = 0.0, 0.02
        while True:
            status = self._driver.ask("status", name=self._name)
            show(status["rows"], status["errors"])
            for text in status["failures"]:
                self._note_loss(text)
            if status["error"]:
                raise failure(status["error"])
            if not status["running"]:
                return commit.result()
            if commit.done():
                commit.result()
                if status["kept"] > self.rows and time.monotonic() >= due:
                    due = time.monotonic() + interval
                    commit = committer.submit(self._commit)
            time.sleep(pause := min(pause * 1.5, _POLL_SECONDS))

    def _note_loss(self, text: str) -> None:
        if isinstance(error := failure(text), DataError | SettingError):
            raise error  # another try would meet it again
        self.lost = text
        cause = without_java_trace(text).strip().splitlines()[-1]
        log.warning("A task was lost, and a later pass scores the rest of its rows: %s", cause)

    def _end(self, committer: ThreadPoolExecutor) -> None:
        try:
            self._driver.ask("end", name=self._name)
        finally:
            committer.shutdown()
        self._commit(last=True)

    def _commit(self, last: bool = False) -> None:
        pieces = [p for p in self._workspace.pieces_in(self._folder) if p.path not in self._given]
        if pieces := pieces if last else self._output.worth_a_commit(pieces):
            # Before the commit: if that fails, nobody knows which of them the output has.
            self._given.update(piece.path for piece in pieces)
            self.rows += sum(piece.rows for piece in pieces)
            self.errors += sum(piece.errors for piece in pieces)
            self._output.commit(self._workspace, pieces)
