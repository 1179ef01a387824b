"""The clients as programs get them: those of `client/`, with `map`, which also needs files and a state folder."""

import asyncio
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from .client import async_client, sync_client
from .client.cache.answer_cache import AnswerCache
from .client.cache.fingerprints import PoolFingerprints

if TYPE_CHECKING:
    from .run.result import MapResult


class Client(sync_client.Client):
    __doc__ = sync_client.Client.__doc__

    def map(
        self,
        fn: Callable[..., Any] | str | None,
        input: Any,
        *,
        output: str | os.PathLike[str] | None = None,
        id: str | None = None,
        concurrency: int | None = None,
        row_timeout: float | None = None,
        limit: int | None = None,
        **options: Any,
    ) -> "MapResult":
        """Run an async function or a template for each row of `input`, and return the rows as a `MapResult`.

            async def answer(llm, row):
                output = await llm.chat(row["question"], max_tokens=200)
                return {"answer": output.text}

            rows = client.map(answer, [{"question": "Why is the sky blue?"}], output="answers.jsonl")
            print(client.map("Give this a title: {answer}", rows, chat=True, max_tokens=20))

        - `fn` is an `async def fn(llm, row)`, which gets a `PipelineLLM` and a dict, and returns or yields new columns.
          Or it is a template with columns in braces. With the option `turns_column`, which runs a list of a user's
          turns as one conversation, it is None.
        - `input` is a path, a list of `Path`s, a table (pandas, polars, Arrow or `datasets`), an iterable of dicts or
          strings, or an earlier result.
        - `output` is a file to write the rows to. Every answer is then kept in `OUTPUT.state`, and a later `map` makes
          only the calls that are new.
        - `id` names the column that identifies a row, in which a repeated value is refused. Without it, a row is known
          by all its cells, apart from the `index` and `error` of an earlier result.
        - `concurrency` is the most rows under way. The default keeps the engines full.
        - `row_timeout` is the seconds after which a row fails. Waiting for its turn, or its model's, does not count.
        - `limit` takes only so many rows from the start of the input.
        - `sample=N` runs only N rows from all over the input, the same ones each time. The result prints them all,
          readably. `output` is left alone, and the same `map` without `sample` reuses the answers.

        The function runs on the caller's thread, unless that has a running event loop, as a notebook's has. All of a
        client's maps share one loop.

        A row whose function raises fails alone, and has the cause in its `error`. If the first 20 rows all raise, the
        whole call raises a `JobError`. These are the `options`:

        - `restart`, `retry_failed`, `overwrite`, `allow_mixed`, `state`, `cache`, `seed`, `order`, `trace`,
          `keep_columns`, `format`, `encoding`, `delimiter`, `quoting`, `no_header`, `sheet`, `update`, `shard` and
          `shard_files` are those of `promptmill run`. The last two are pairs, such as `(0, 4)`.
        - `model`, `priority`, `use_tqdm`, `on_progress` and `progress_interval` are as in `generate`.
        - With a function, any other is a default for its calls, such as `max_tokens` or `system`.
        - With a template, any other is a sampling parameter, or an option of `promptmill run` for the prompt, with
          underscores, such as `chat`, `system`, `schema` or `choices`.
        """
        # Only now, since most programs never call this.
        from .run.map_arguments import naming_arguments, runner_for_map

        options |= {"output": output, "id": id, "concurrency": concurrency, "row_timeout": row_timeout, "limit": limit}
        with ExitStack() as stack:
            with naming_arguments():
                runner = stack.enter_context(closing(runner_for_map(self._core, fn, input, options)))
                runner.open()
            runner.connect(self._core, self._fingerprints(options.get("model") or self.model, runner.model_notes))
            runner.run_blocking(self._core.callers_loop)
            return runner.finish()

    def _fingerprints(self, model: str | None, notes: AnswerCache) -> PoolFingerprints:
        """A `Pool` may know them without loading a model."""
        return PoolFingerprints(self._core.connection)


class AsyncClient(async_client.AsyncClient):
    __doc__ = async_client.AsyncClient.__doc__

    async def map(
        self,
        fn: Callable[..., Any] | str | None,
        input: Any,
        *,
        output: str | os.PathLike[str] | None = None,
        id: str | None = None,
        concurrency: int | None = None,
        row_timeout: float | None = None,
        limit: int | None = None,
        **options: Any,
    ) -> "MapResult":
        """Run an async function or a template for each row of `input`, and return the rows as a `MapResult`.

            print(await client.map("Summarise: {text}", [{"text": "It rained all day."}], chat=True, max_tokens=50))

        The arguments and the `options` are those of `Client.map`. The function runs on the caller's event loop.
        """
        from .run.map_arguments import naming_arguments, runner_for_map

        options |= {"output": output, "id": id, "concurrency": concurrency, "row_timeout": row_timeout, "limit": limit}
        with ExitStack() as stack:
            with naming_arguments():
                runner = await asyncio.to_thread(runner_for_map, self._core, fn, input, options)
                await _to_its_end(stack.enter_context(closing(runner)).open)
            runner.connect(self._core)
            await runner.run()
            result: MapResult = await _to_its_end(runner.finish)
            return result


async def _to_its_end(work: Callable[[], Any]) -> Any:
    """On a thread. A cancellation waits for it, since it uses the locks that are let go of next."""
    task = asyncio.create_task(asyncio.to_thread(work))
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
