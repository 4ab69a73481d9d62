"""One run of the callback: trace the fit, load its data, and plan, run and select the stages."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from pretrain_lightning.callback.budget import BudgetAllocation, allocate_budget
from pretrain_lightning.callback.cache_key import compute_cache_key
from pretrain_lightning.callback.config import CallbackConfig
from pretrain_lightning.callback.context import StageContext
from pretrain_lightning.callback.deadline import DeadlineExceededError
from pretrain_lightning.callback.input_scale import check_input_scale
from pretrain_lightning.callback.labelled_batches import LabelledBatches
from pretrain_lightning.callback.module_adapter import LightningModuleAdapter
from pretrain_lightning.callback.stage_cache import StageCache, create_cache_directory
from pretrain_lightning.callback.stage_planning import plan_stages
from pretrain_lightning.callback.stage_selection import SelectionResult, StageSelector
from pretrain_lightning.callback.teacher import Teacher
from pretrain_lightning.callback.train_loader import (
    copy_train_loader,
    disable_cycling,
    get_batch_limit,
)
from pretrain_lightning.callback.unlabelled_data import (
    InputSelector,
    make_input_extractor,
    make_unlabelled_loader,
    resolve_data_argument,
    validate_unlabelled_batch,
)
from pretrain_lightning.callback.unused_arguments import warn_about_unused_arguments
from pretrain_lightning.callback.validation_evaluator import make_validation_evaluator
from pretrain_lightning.callback.validation_scorers import Monitor
from pretrain_lightning.callback.weight_copies import ParameterGroups, WeightCopies
from pretrain_lightning.data.batches.inputs import read_inputs
from pretrain_lightning.data.batches.loaders import get_loader_length
from pretrain_lightning.data.batches.pytree import map_leaves
from pretrain_lightning.data.batches.sources import get_first_batch
from pretrain_lightning.data.rows import Rows
from pretrain_lightning.errors import InputError, NothingToPretrainError
from pretrain_lightning.tracing.encoder import TracedEncoder, draw_sample_batches
from pretrain_lightning.tracing.encoder_tracer import (
    ALREADY_TRAINED_MESSAGE,
    EncoderTracer,
    WeightState,
)
from pretrain_lightning.training.budget import ComputeBudget
from pretrain_lightning.training.stages.curves import LogCurves
from pretrain_lightning.training.stages.progress import ProgressDisplay


class ModuleNotReadyError(Exception):
    """Signal to defer pretraining to the first batch, since the module's set-up is incomplete."""


@dataclass
class PretrainRunner:
    """One run of the callback. Call `run` inside `adapter.isolate_state`.

    Attributes:
        adapter: The user's module and Trainer.
        spec: The callback's settings.
        layers: The callback's `layers`.
        data: The callback's `data`.
        input_selector: The callback's `input`.
        dirpath: The callback's `dirpath`.
        use_validation: The callback's `use_validation`.
        monitor: The callback's `monitor` and `mode`, or None.
        freeze_epochs: The callback's `freeze_epochs`.
        can_defer: Whether `run` may raise `ModuleNotReadyError`.
    """

    adapter: LightningModuleAdapter
    spec: CallbackConfig
    layers: str | Sequence[str] | None
    data: Any
    input_selector: InputSelector
    dirpath: Path | None
    use_validation: bool
    monitor: Monitor | None
    freeze_epochs: int
    can_defer: bool

    def run(self) -> tuple[SelectionResult, ParameterGroups]:
        """Return the result of the stages, and the names of the network's tensors."""
        adapter = self.adapter
        requested_spec = self.spec
        if adapter.trainer.fast_dev_run:
            self.spec = replace(self.spec, max_batches=1)
            self.dirpath = None
        tracer = EncoderTracer(adapter.module, self.layers, adapter.compute_loss)
        with _downgrade_input_errors():
            train_loader = copy_train_loader(adapter.trainer)
            example_batch = get_first_batch(train_loader)
            self._trace_encoder(tracer, example_batch)
            tracer.graph.before_run = adapter.deadline.raise_if_expired
            groups = ParameterGroups.from_graph(adapter.module, tracer.graph)
            copies = WeightCopies(adapter.module, groups, excluded_objects=adapter.excluded_objects)
            labelled_batches = self._read_labelled_batches(tracer, train_loader)
        validation_evaluator = None
        if self.use_validation:
            validation_evaluator = make_validation_evaluator(
                adapter, tracer, labelled_batches, train_loader, self.spec, self.monitor
            )
        weight_state = tracer.weight_state
        # A new head on pretrained layers reads no unlabelled data unless it has `data`.
        trains_on_fit_inputs = self.data is None and (
            weight_state is WeightState.RANDOM or self.spec.teacher is not None
        )
        uses_holdout = not (validation_evaluator or adapter.trainer.fast_dev_run)
        with _downgrade_input_errors():
            uses_holdout = uses_holdout and not labelled_batches.holdout_skip_reason
            if is_split := trains_on_fit_inputs and uses_holdout:
                train_loader = labelled_batches.make_unlabelled_loader(0)
        encoder = self._build_encoder(tracer, train_loader, example_batch)
        if self.data is not None:
            check_input_scale(encoder, [trace.inputs for trace in labelled_batches.traces])
        teacher = Teacher(self.spec.teacher, encoder) if self.spec.teacher else None
        cache = self._open_cache(tracer, teacher, encoder, labelled_batches, copies)
        context = StageContext(
            self.spec, adapter, encoder, labelled_batches, cache, copies, is_split
        )
        stages = plan_stages(context, weight_state, teacher, has_data=self.data is not None)
        budget = allocate_budget(context, stages, validation_evaluator)
        if weight_state is WeightState.FINETUNED and not budget.holdout_folds:
            raise NothingToPretrainError(
                f"the layers are trained already, and {budget.holdout_skip_reason}"
            )
        with _downgrade_input_errors(), ExitStack() as stack:
            if adapter.trainer.is_global_zero and budget.stages:
                self._print_plan(context, budget, weight_state, teacher)
                warn_about_unused_arguments(
                    requested_spec,
                    budget.stages,
                    data=self.data,
                    input_selector=self.input_selector,
                    is_streamed=isinstance(self.data, Iterator)
                    or not isinstance(encoder.inputs, Rows),
                )
                self._add_logging_callbacks(context, budget, stack)
            frozen_epoch_counts = dict.fromkeys(groups.encoder, self.freeze_epochs)
            return StageSelector(context, budget, frozen_epoch_counts).run(), groups

    def _trace_encoder(self, tracer: EncoderTracer, example_batch: Any) -> None:
        """Trace `training_step`, or raise `ModuleNotReadyError` if a later hook may change it."""
        adapter = self.adapter
        tracing_error = None
        try:
            tracer.trace_encoder(example_batch, is_loss=True, allow_mlp_head=self.spec.is_auto)
        except DeadlineExceededError:
            raise
        except Exception as error:
            tracing_error = error
        # A later hook may create an attribute that the step needs, or freeze pretrained layers.
        should_defer = bool(tracing_error) or (
            tracer.weight_state is not WeightState.RANDOM and adapter.has_later_hooks
        )
        if self.can_defer and adapter.process_group.reduce_any(should_defer):
            raise ModuleNotReadyError
        if tracing_error:
            raise tracing_error
        if tracer.weight_state is WeightState.RANDOM:
            return
        has_new_data = self.data is not None or self.spec.teacher
        if tracer.weight_state is WeightState.FINETUNED and not has_new_data:
            raise NothingToPretrainError(ALREADY_TRAINED_MESSAGE)
        self._freeze_unoptimized_parameters(tracer)

    def _freeze_unoptimized_parameters(self, tracer: EncoderTracer) -> None:
        optimized_names = self.adapter.optimized_parameter_names
        for name, parameter in self.adapter.module.named_parameters():
            if parameter in tracer.graph.trainable_parameters and name not in optimized_names:
                parameter.requires_grad = False

    def _read_labelled_batches(self, tracer: EncoderTracer, train_loader: Any) -> LabelledBatches:
        graph = tracer.graph
        compute_budget = ComputeBudget(self.spec.recipe, self.adapter.device.type)
        max_sample_count = compute_budget.count_labelled_samples(graph.count_macs(graph.nodes))
        if self.adapter.trainer.fast_dev_run:
            max_sample_count = 1
        return LabelledBatches(
            tracer, disable_cycling(train_loader), max_sample_count, self.adapter.deadline
        )

    def _build_encoder(
        self, tracer: EncoderTracer, train_loader: Any, example_batch: Any
    ) -> TracedEncoder:
        """Return the encoder with its unlabelled inputs, from `data` or else `train_loader`."""
        adapter = self.adapter
        graph = tracer.graph
        extract_inputs = make_input_extractor(
            tracer, example_batch, self.input_selector, uses_train_loader=self.data is None
        )
        loader = train_loader
        if self.data is not None:
            data = resolve_data_argument(self.data, adapter.trainer)
            loader = make_unlabelled_loader(
                data, train_loader, example_batch, graph, self.spec.max_batches
            )
            # Without batch independence, a mismatch may come from tracing and not from `data`.
            with nullcontext() if graph.is_batch_independent else _downgrade_input_errors():
                first_batch = get_first_batch(loader)
                validate_unlabelled_batch(first_batch, example_batch, extract_inputs, graph)
        if self.spec.max_batches is None and get_loader_length(loader) is None:
            self.spec = replace(self.spec, max_batches=get_batch_limit(adapter.trainer))
        uses_default_inputs = loader is train_loader and self.input_selector is None
        with _downgrade_input_errors() if uses_default_inputs else nullcontext():
            inputs = read_inputs(
                loader, extract_inputs, self.spec.max_batches, as_rows=graph.is_batch_independent
            )
            # All ranks must compute the input scaling and the modalities from the same samples.
            sample_batches = map_leaves(lambda _, tensor: tensor.cpu(), draw_sample_batches(inputs))
            sample_batches = adapter.process_group.broadcast(sample_batches)
            return TracedEncoder(adapter.module, graph, inputs, adapter.device, sample_batches)

    def _open_cache(
        self,
        tracer: EncoderTracer,
        teacher: Teacher | None,
        encoder: TracedEncoder,
        labelled_batches: LabelledBatches,
        weight_copies: WeightCopies,
    ) -> StageCache:
        process_group = self.adapter.process_group
        if not self.dirpath:
            return StageCache(None, None, process_group)
        graph = tracer.graph
        random_weights: set[Tensor] = set()
        if tracer.weight_state is not WeightState.FINETUNED:
            random_weights |= set(graph.head_parameters)
        if tracer.weight_state is WeightState.RANDOM and self.layers is None:
            random_weights |= graph.trainable_parameters
        teacher_identity = teacher and teacher.backbone.identity
        cache_key = compute_cache_key(
            self.adapter,
            encoder,
            labelled_batches,
            weight_copies,
            settings=(self.spec.serialize_settings(), self.layers, teacher_identity),
            terms=self.spec.terms,
            random_weights=random_weights,
        )
        return StageCache(create_cache_directory(self.dirpath), cache_key, process_group)

    def _print_plan(
        self,
        context: StageContext,
        budget: BudgetAllocation,
        weight_state: WeightState,
        teacher: Teacher | None,
    ) -> None:
        stage_lines = budget.format_plan()
        if teacher and any("teacher" in stage.used_arguments for stage in budget.stages):
            stage_lines.append(teacher.format_summary())
        for name in budget.dropped_stage_names:
            stage_lines.append(f"{name}: skipped, since max_time is too short")
        verb = "Pretraining" if weight_state is WeightState.RANDOM else "Adapting"
        trains_encoder = any(stage.trains_encoder for stage in budget.stages)
        lines = context.encoder.format_plan(stage_lines, verb, trains_encoder=trains_encoder)
        if context.cache.hit_count:
            lines.append(f"  Completed stages are loaded from {self.dirpath}.")
        elif not context.is_dev_run:
            total_seconds = context.deadline.elapsed_seconds + budget.estimated_seconds
            lines.append(f"  This takes about {total_seconds:.0f} seconds in all.")
        print(*lines, sep="\n", file=sys.stderr)

    def _add_logging_callbacks(
        self, context: StageContext, budget: BudgetAllocation, stack: ExitStack
    ) -> None:
        """Add curve logging to `context`, and a progress display that closes with `stack`."""
        context.logging_callbacks.append(LogCurves(self.adapter.loggers, "pretrain/"))
        mac_counts = {
            name: mac_count
            for stage in budget.stages
            for name, mac_count in stage.mac_counts.items()
        }
        if mac_counts and self.adapter.trainer.progress_bar_callback is not None:
            display = stack.enter_context(ProgressDisplay("pretraining", mac_counts))
            context.logging_callbacks.append(display)


@contextmanager
def _downgrade_input_errors() -> Iterator[None]:
    """Convert `InputError` to `NothingToPretrainError`, which warns and lets the fit continue.

    Use it around code whose errors are not caused by the callback's arguments.
    """
    try:
        yield
    except NothingToPretrainError:
        raise
    except InputError as error:
        reason = str(error).rstrip(".")
        raise NothingToPretrainError(reason[:1].lower() + reason[1:]) from None
