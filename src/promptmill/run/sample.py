"""`--sample`: a run of a few rows that has no output, and that shares only its answers with the whole run."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from promptmill.client.cache.answer_cache import AnswerCache
from promptmill.client.cache.answer_folder import AnswerFolder
from promptmill.errors import UsageError

from .contents import read_contents
from .spec import OutputSpec, RunSpec, Sample
from .state import FORMAT, Manifest, State


def as_sample(whole: RunSpec, size: object, *, readable: bool = True) -> RunSpec:
    """The run of `size` of that run's rows, or that run itself if `size` is None."""
    if size is None:
        return whole
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise UsageError("--sample: give a whole number of rows, from 1")
    if whole.reuse.restart:
        raise UsageError("--restart would discard the whole run's answers, and --sample leaves that run alone")
    return replace(
        whole,
        output=OutputSpec(flat=whole.output.flat, stdout=whole.output.stdout, readable=readable),
        # Like an update, it makes a new answer wherever a kept one is in doubt.
        reuse=whole.reuse.model_copy(update={"update": True}),
        # It draws no round of samples from a client, so the whole `map` after it finds these.
        pipeline=whole.pipeline and whole.pipeline.model_copy(update={"earlier_maps": None}),
        sample=Sample(size, whole),
    )


def what_became_of_the_answers(sample: Sample) -> str:
    """A sentence for the end of the command."""
    whole = sample.whole
    if not (whole.output.state_folder or whole.reuse.shared_cache):
        return "This was a sample. With -o, its answers would be kept for the whole run."
    return "This was a sample, so no output was written. The same command without --sample reuses its answers."


class SampleState(State):
    """It has no folder, so nothing of the sample's run is noted. Its answers are in the whole run's folder."""

    def __init__(self, sample: Sample) -> None:
        super().__init__(None)
        self._whole = State(sample.whole.output.state_folder)
        self.answers, self.model_notes = self._whole.answers, self._whole.model_notes

    def cache(self, shared: AnswerFolder | None = None, *, no_cache: bool = False) -> AnswerCache:
        """As the whole run's."""
        return self._whole.cache(shared, no_cache=no_cache)

    @contextlib.contextmanager
    def locked(self, outputs: Sequence[str]) -> Iterator[None]:
        """As `State.locked`, for the whole run's folder."""
        with self._whole.locked(outputs):
            if self._whole.folder and not self._whole.cache().has_answers():
                _before_the_first_answers(self._whole)
            yield


def _before_the_first_answers(state: State) -> None:
    """An output whose answers are gone is the only copy of its rows, and a sample's answers must not hide that."""
    stored = state.read_manifest()
    if stored and stored["format"] < FORMAT:
        raise UsageError(
            f"an earlier release made {state.folder}, and kept no answers in it. Continue that run once without "
            "--sample, or give another -o"
        )
    # A run that has not started may be continued with any options.
    manifest = state.load() or Manifest(options=None)
    if manifest.written or manifest.migrated_at or read_contents(state):
        manifest.lacks_answers = True
    state.save(manifest)
