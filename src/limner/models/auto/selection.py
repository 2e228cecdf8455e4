"""The record of which models `auto` selected, with their validation results."""

from typing import Any, Literal

from msgspec import Struct, field

from limner.common.i18n import Message, PluralMessage, Text, join_list, join_sentences

Effort = Literal["low", "normal", "high"]


class TrialResult(Struct, frozen=True):
    """The validation metrics of one model configuration.

    Attributes:
        model: The model's name.
        params: The model's parameters.
        ndcg: The mean NDCG@20, by which trials are compared.
        precision: The mean precision@10, which is reported to users.
    """

    model: str = field(name="model")
    params: dict[str, Any] = field(name="params")
    ndcg: float = field(name="ndcg")
    precision: float = field(name="precision")


class ModelSelection(Struct, frozen=True):
    """The result of the search of `auto`. Model files and snapshots store it.

    Attributes:
        effort: The search budget.
        repeats: Whether users' own items are recommended again.
        repeat_rate: The result of `compute_repeat_rate` on the training data.
        validation_description: What was held out for validation or, if `results` is empty, why nothing was.
        trial_count: The number of model configurations that were evaluated.
        sources: The models in use, with the best first.
        results: The metrics of the popularity baseline, of the best single model and of the ranker, if there is one,
            on users that the ranker was not trained on.
        ranker: The LightGBM model that reranks the candidates of `sources`, in text format, or None.
        log_end_us: The latest timestamp in the training data, in microseconds since the Unix epoch.
        pair_count: The number of positive user-item pairs in the training data.
        applicable_components: The result of `list_applicable_components` on the training data.
        sampled_user_count: The size of the sample that `results` come from, if the log was too large to use whole.
    """

    effort: Effort = field(name="effort")
    repeats: bool = field(name="repeats")
    repeat_rate: float = field(name="repeat_rate")
    validation_description: Text = field(name="validation")
    trial_count: int = field(name="trials")
    sources: list[TrialResult] = field(name="sources")
    results: list[TrialResult] = field(name="results")
    ranker: str | None = field(name="ranker")
    log_end_us: int | None = field(name="end")
    pair_count: int = field(name="pairs")
    applicable_components: list[str] = field(name="suited")
    sampled_user_count: int | None = field(name="sampled", default=None)

    def describe(self) -> Text:
        """Summarize the selected models and their precision compared with the popularity baseline."""
        models = self._format_models()
        repeats_note = None
        if self.repeats:
            repeats_note = Message("It recommends repeats, since the repeat rate is {rate:.0%}.", rate=self.repeat_rate)
        if not self.results:
            summary = Message("auto uses {models}: {reason}.", models=models, reason=self.validation_description)
            return join_sentences(summary, repeats_note)

        summary = PluralMessage(
            "auto chose {models} after {count:,} trial, validated on {validation}.",
            "auto chose {models} after {count:,} trials, validated on {validation}.",
            models=models,
            count=self.trial_count,
            validation=self.validation_description,
        )
        sampling_note = None
        if self.sampled_user_count:
            sampling_note = Message(
                "The log is large, so the selection used a sample of {count:,} users.", count=self.sampled_user_count
            )
        return join_sentences(summary, self._format_precision(), sampling_note, repeats_note)

    def _format_models(self) -> str:
        names = [source.model for source in self.sources]
        if self.ranker:
            return Message("a learned ranker over {models}", models=join_list(names))
        first_name, *fallback_names = names
        if not fallback_names:
            return first_name
        return Message("{model} followed by {fallback}", model=first_name, fallback=join_list(fallback_names))

    def _format_precision(self) -> Message:
        baseline_result, *_, selected_result = self.results
        baseline = baseline_result.precision
        precision = selected_result.precision
        if not baseline:
            return Message(
                "Its validation precision@10 is {precision:.1%}, against {baseline:.1%} for popular items.",
                precision=precision,
                baseline=baseline,
            )
        return Message(
            "Its validation precision@10 is {precision:.1%}, against {baseline:.1%} for popular items "
            "({ratio:.1f} times as high).",
            precision=precision,
            baseline=baseline,
            ratio=precision / baseline,
        )
