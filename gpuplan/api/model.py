"""The `Model` class of the Python API."""

import copy
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from executors.interface import Array
from executors.locking import RUNTIME_LOCK, synchronized, synchronized_cached_property
from executors.profiling.kernel_timer import KernelTimer
from executors.runtime.device_arrays import DeviceArray
from gpuplan.api.drafting import Draft, create_runners
from gpuplan.diagnostics.explain import explain_pipeline_parallel, explain_single_device
from gpuplan.diagnostics.workload import Workload, create_array_workload, create_encoder_workload, create_step_workload
from gpuplan.engine.core import EngineCore
from gpuplan.engine.model_runner import ModelRunner
from gpuplan.engine.request import Request
from gpuplan.runtime.devices import load_profile
from gpuplan.runtime.executable_cache import ExecutableCache
from gpuplan.runtime.model_source import ModelSource
from gpuplan.runtime.pipeline_parallel import PipelineParallelCache
from gpuplan.support.console import log_message
from gpuplan.support.per_device import parse_per_device_values
from gpuplan.tasks.array_calls import ArrayRunner
from gpuplan.tasks.generation import Generation, compute_logits
from gpuplan.tasks.prompts import EncodedPrompt, PromptEncoder
from planner.autotune import tuner
from planner.explain.pipeline_report import PipelineReport
from planner.explain.report import Report
from planner.search.hints import parse_hint
from specs.binding.entry_points import DRAFT_ENTRY_POINT, find_entry_point
from specs.checkpoints.checkpoint import Checkpoint
from specs.checkpoints.sampling_defaults import read_sampling_defaults
from specs.ir.sampling import SamplingParams
from specs.parser.syntax_tree import Spec
from specs.support.errors import UserError

if TYPE_CHECKING:
    from gpuplan.inputs.audio import AudioSource
    from gpuplan.tasks.classification import ImageClassifier, Prediction
    from gpuplan.tasks.embedding import Embedder
    from gpuplan.tasks.reranking import Reranker
    from gpuplan.tasks.transcription import Transcriber
    from gpuplan.text.grammar import GrammarCompiler
    from gpuplan.text.tokenizer import Tokenizer

CACHE_FORMATS = {"auto": "F32", "int8": "I8"}
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


class Model:
    """Any thread may call any method. Code that binds, plans or runs a graph must hold `RUNTIME_LOCK`."""

    @synchronized
    def __init__(
        self,
        name: str,
        spec: Spec,
        checkpoint: Checkpoint | None,
        executable_cache: ExecutableCache,
        context_length: int | None,
        cache_type: str = "auto",
        speculate: bool = False,
        draft: Draft | None = None,
    ) -> None:
        self.name = name
        self.spec = spec
        self.checkpoint = checkpoint
        self.executable_cache = executable_cache
        self._array_runner = ArrayRunner(spec, checkpoint, executable_cache)
        self._engine: EngineCore | None = None
        self._runner = self._draft_runner = None
        if spec.is_language_model:
            runner, self._draft_runner = create_runners(
                ModelSource(spec, checkpoint),
                executable_cache,
                context_length,
                CACHE_FORMATS[cache_type],
                speculate,
                draft,
            )
            self._runner = runner
            if isinstance(executable_cache, PipelineParallelCache):
                executable_cache.representative_graph_factory = lambda: runner.build_graph(
                    runner.sizing.get_batch_shape(1)
                )

    def __repr__(self) -> str:
        return f"<gpuplan.Model {self.name}>"

    @synchronized_cached_property
    def default_sampling(self) -> SamplingParams:
        """The checkpoint's sampling settings, with gpuplan's defaults for those that it omits."""
        sampling, ignored_settings = read_sampling_defaults(self.checkpoint)
        if ignored_settings:
            log_message(f"Unsupported sampling defaults of {self.name} are not applied: {', '.join(ignored_settings)}.")
        return sampling

    @property
    def runner(self) -> ModelRunner:
        if self._runner is None:
            raise UserError(
                f"{self.name} is not a language model: its spec needs the input `tokens` and the output `logits`"
            )
        return self._runner

    @property
    def engine(self) -> EngineCore:
        """The generation loop that all requests of this model share. A failed or closed engine is replaced."""
        with RUNTIME_LOCK:
            if self._engine is None or self._engine.failure:
                self._engine = EngineCore(self.runner, self._draft_runner)
            return self._engine

    @synchronized_cached_property
    def entry_points(self) -> Mapping[str, "Model"]:
        """The spec's other graphs that the checkpoint has, as models that share this one's weights on the device."""
        names = [name for name in self.spec.entry_points if not (self._runner and name == DRAFT_ENTRY_POINT)]
        return {
            name: Model(f"{self.name}:{name}", spec, self.checkpoint, self.executable_cache.create_sibling(), None)
            for name in names
            if (spec := find_entry_point(self.spec, self.checkpoint, name))
        }

    @synchronized_cached_property
    def tokenizer(self) -> "Tokenizer":
        from gpuplan.text.loader import load_tokenizer

        if self.checkpoint is None:
            raise UserError(f"{self.name} has no tokenizer; pass a checkpoint, and the spec with --spec")
        return load_tokenizer(self.checkpoint)

    @synchronized_cached_property
    def prompt_encoder(self) -> PromptEncoder:
        return PromptEncoder(self.name, self.checkpoint, self.tokenizer, self._runner)

    @synchronized_cached_property
    def _grammar_compiler(self) -> "GrammarCompiler":
        from gpuplan.text.grammar import GrammarCompiler

        return GrammarCompiler(self.tokenizer)

    @synchronized_cached_property
    def embedder(self) -> "Embedder":
        from gpuplan.tasks.embedding import Embedder

        if not (self.spec.is_encoder and self.checkpoint):
            raise UserError(
                f"{self.name} is not an encoder: expected a checkpoint, such as BERT's, "
                "whose spec has the inputs `tokens` and `lengths` and the output `embeddings`"
            )
        return Embedder(self.spec, self.checkpoint, synchronized(self._array_runner.run_to_host))

    @synchronized_cached_property
    def reranker(self) -> "Reranker":
        from gpuplan.tasks.reranking import Reranker

        if not (self.spec.is_reranker and self.checkpoint):
            raise UserError(
                f"{self.name} is not a cross-encoder: expected a checkpoint, such as a BertForSequenceClassification, "
                "whose spec has the inputs `tokens` and `lengths` and the output `scores`"
            )
        return Reranker(self.spec, self.checkpoint, synchronized(self._array_runner.run_to_host))

    @synchronized_cached_property
    def classifier(self) -> "ImageClassifier":
        from gpuplan.tasks.classification import ImageClassifier

        if not (self.spec.is_classifier and self.checkpoint):
            raise UserError(
                f"{self.name} is not an image classifier: expected a checkpoint, such as ViT's, "
                "whose spec has the input `pixels` and the output `probabilities`"
            )
        return ImageClassifier(self.spec, self.checkpoint, synchronized(self._array_runner.run_to_host))

    @synchronized_cached_property
    def transcriber(self) -> "Transcriber":
        from gpuplan.tasks.transcription import Transcriber

        if not (self.spec.is_transcriber and self.checkpoint and (encoder := self.runner.encoder)):
            raise UserError(
                f"{self.name} is not a speech model: expected a checkpoint, such as Whisper's, "
                "whose spec has the entry points `encoder` and `peak_power`"
            )
        return Transcriber(self.spec, self.checkpoint, self.tokenizer, encoder, self.runner.max_context_length)

    def __call__(self, /, **inputs: Any) -> dict[str, Array]:
        """Run the spec on arrays, and return its outputs by name."""
        if self._runner:
            if self._runner.has_cross_attention and self._runner.encoder and inputs.keys() > {"tokens"}:
                token_ids, encoder_input = inputs.pop("tokens"), self._runner.encoder.create_input(inputs)
                return {"logits": compute_logits(self.engine, token_ids, encoder_inputs=[encoder_input])}
            if set(inputs) != {"tokens"}:
                raise UserError(
                    f"a language model takes a prompt (-p TEXT) or only the input `tokens`, got inputs {list(inputs)}"
                )
            return {"logits": self.logits(inputs["tokens"])}
        with RUNTIME_LOCK:
            return self._array_runner.run_to_host(inputs)

    def on_device(self, /, **inputs: Any) -> Mapping[str, Array | DeviceArray]:
        """Submit a run, and return its outputs as device arrays, which any later call accepts as inputs."""
        if self._runner:
            raise UserError("on_device does not support language models; use logits(ids) or generate(...)")
        with RUNTIME_LOCK:
            return self._array_runner.run_on_device(inputs)

    def to_device(self, array: Any) -> Array | DeviceArray:
        """Copy `array` to the model's device, as f32, i32 or bool."""
        with RUNTIME_LOCK:
            return self._array_runner.to_device(array)

    def wait(self) -> None:
        """Block until the device has finished all submitted work."""
        with RUNTIME_LOCK:
            self._array_runner.wait_until_idle()

    @synchronized
    def logits(self, ids: Sequence[int] | Sequence[Mapping[str, Any]], chunk_size: int | None = None) -> Array:
        """Return the next token's logits after each token, as float32 [len(ids), vocabulary].

        `ids` may also be messages. `chunk_size` limits the tokens per step. With 1, the decode plan computes them.
        """
        if chunk_size is not None and chunk_size < 1:
            raise UserError(f"chunk_size must be at least 1, got {chunk_size}")
        has_messages = isinstance(ids, list | tuple) and any(isinstance(item, Mapping) for item in ids[:1])
        prompt = self._encode_prompt(ids, False, skip_reasoning=False) if has_messages else EncodedPrompt(ids)  # type: ignore[arg-type]
        return compute_logits(self.engine, prompt.token_ids, chunk_size, prompt.encoder_inputs)

    def embed(self, texts: str | Iterable[str], *, truncate: bool = False) -> Array:
        """Return float32 [len(texts), width]. A text that is too long is an error, unless `truncate` is set."""
        return self.embedder.embed_texts([texts] if isinstance(texts, str) else texts, truncate)

    def rerank(self, query: str, documents: str | Iterable[str], *, truncate: bool = False) -> Array:
        """Return float32 [len(documents)]: each document's relevance to `query`, before any sigmoid.

        A pair that is too long is an error, unless `truncate` is set.
        """
        pairs = self.reranker.tokenize_pairs(query, [documents] if isinstance(documents, str) else documents, truncate)
        return self.reranker.score_pairs(pairs)

    def classify(self, images: Any, top: int = 5) -> "list[list[Prediction]]":
        """Return the `top` labels of each image as (name, probability). An image is a path, pillow image or array."""
        is_batch = isinstance(images, Iterable) and not isinstance(images, str) and getattr(images, "ndim", 4) == 4
        return self.classifier.classify_images(images if is_batch else [images], top)

    def transcribe(
        self, audio: "AudioSource", *, language: str | None = None, prompt: str = "", format: str = "text"
    ) -> str:
        """Return the speech in `audio` as text, json, srt or vtt. `audio` is a path, a file's bytes, or samples."""
        from gpuplan.inputs.audio import decode_audio
        from gpuplan.tasks.transcription import TranscriptionOptions, run_isolated_request
        from gpuplan.text.transcripts import TRANSCRIPT_FORMATTERS

        if format not in TRANSCRIPT_FORMATTERS:
            raise UserError(f"format must be one of {', '.join(TRANSCRIPT_FORMATTERS)}, got {format!r}")
        transcriber, options = self.transcriber, TranscriptionOptions(language, prompt, format != "text")
        transcriber.validate_options(options)
        with decode_audio(audio, transcriber.params.sample_rate) as recording:
            run_request = partial(run_isolated_request, self.engine)
            return TRANSCRIPT_FORMATTERS[format](transcriber.transcribe_recording(recording, options, run_request))

    @synchronized
    def encode(self, prompt: Prompt, raw: bool = False) -> Sequence[int]:
        """Return the token ids that `generate` starts from."""
        return self._encode_prompt(prompt, raw, skip_reasoning=False).token_ids

    def _encode_prompt(self, prompt: Prompt, raw: bool, *, skip_reasoning: bool) -> EncodedPrompt:
        """With `skip_reasoning`, a chat prompt ends where the answer starts, so a grammar can apply at once."""
        context_length = self._runner.max_context_length if self._runner else None
        if isinstance(prompt, str):
            if raw or not self.tokenizer.has_chat_template:
                return EncodedPrompt(self.tokenizer.encode_prompt(prompt, context_length))
            prompt = [{"role": "user", "content": prompt}]
        if messages := [message for message in prompt if isinstance(message, Mapping)]:
            return self.prompt_encoder.encode_messages(messages, context_length, skip_reasoning)
        return EncodedPrompt(prompt)  # type: ignore[arg-type]

    @synchronized
    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        *,
        raw: bool = False,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repeat_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        json_schema: Mapping[str, Any] | None = None,
    ) -> Generation:
        """Return an iterator of text. `prompt` is a user's message, a list of messages, or token ids.

        A sampling setting of None takes its value from `default_sampling`.
        """
        engine = self.engine
        sampling = self.default_sampling.override(temperature, top_k, top_p, min_p, repeat_penalty)
        prompt_token_ids, encoder_inputs = self._encode_prompt(prompt, raw, skip_reasoning=json_schema is not None)
        grammar = None
        if json_schema is not None:
            from gpuplan.text.grammar import build_json_grammar

            grammar = self._grammar_compiler.compile_matcher(build_json_grammar(json_schema))
        request = Request(
            copy.copy(prompt_token_ids),  # it is read only when the iteration starts
            max_tokens,
            sampling,
            secrets.randbits(31) if seed is None else seed,
            self.tokenizer.stop_token_ids,
            grammar=grammar,
            max_cached_length=0,  # a cached prefix would change the prefill chunks, and so the rounding
            is_batch_invariant=True,
            is_reproducible=seed is not None or sampling.temperature == 0,
            encoder_inputs=encoder_inputs,
        )
        return Generation(engine, self.tokenizer, request, stop)

    @synchronized
    def create_workload(
        self,
        tokens: int | None = None,
        depth: int = 0,
        sequences: int = 1,
        dims: Mapping[str, int] | None = None,
        *,
        encoder: bool = False,
    ) -> Workload:
        """Return a step of `tokens` tokens at KV length `depth`, or an array spec or the `encoder` at sizes `dims`."""
        dims = dict(dims or {})
        if (encoder or self._runner is None) and (tokens, depth, sequences) != (None, 0, 1):
            raise UserError("tokens, depth and sequences apply only to language models' steps; use --dim NAME=N")
        if encoder:
            if not (self._runner and self._runner.encoder):
                raise UserError(f"{self.name} is neither an encoder-decoder nor a language model with a vision tower")
            return create_encoder_workload(self.name, self._runner.encoder, self.checkpoint, dims)
        if self._runner is None:
            return create_array_workload(self.name, self.spec, self.checkpoint, dims)
        tokens = dims.pop(self.spec.size_names[0], tokens) if self.spec.size_names else tokens
        if dims:
            raise UserError(f"the spec has no size '{next(iter(dims))}'; use --tokens, --depth or --sequences")
        return create_step_workload(self.name, self._runner, tokens, depth, sequences)

    @synchronized
    def explain(
        self,
        tokens: int | None = None,
        depth: int = 0,
        *,
        sequences: int = 1,
        dims: Mapping[str, int] | None = None,
        encoder: bool = False,
        analyze: bool = False,
        why: bool = False,
        hints: Sequence[str] = (),
        profile: str | Path | None = None,
    ) -> Report | PipelineReport:
        """Report the plan of one step. Without `analyze` it reads no weights, and with `profile` it needs no device."""
        cache, device_caches = self.executable_cache, self.executable_cache.device_caches
        profiles = [load_profile(name) for name in parse_per_device_values(profile) if name]
        if profiles and len(profiles) != len(device_caches):
            raise UserError(
                f"expected one profile per device or memory limit ({len(device_caches)}), got {len(profiles)}"
            )
        if not profiles:
            purpose = "explain without --profile"
            profiles = [device_cache.require_device(purpose).profile for device_cache in device_caches]
        elif analyze:
            profiles = [
                device_cache.require_device("--analyze").restrict_profile(target_profile)
                for device_cache, target_profile in zip(device_caches, profiles, strict=True)
            ]
        if self._runner:
            self._runner.apply_memory_budget(profiles[0])
        workload = self.create_workload(tokens, depth, sequences, dims, encoder=encoder)
        extra_hints = tuple(map(parse_hint, [hints] if isinstance(hints, str) else hints))
        options = replace(cache.options, hints=(*cache.options.hints, *extra_hints))
        if isinstance(cache, PipelineParallelCache):
            return explain_pipeline_parallel(cache, profiles, workload, options, analyze, why)
        return explain_single_device(cache, profiles[0], workload, options, analyze, why)

    @synchronized
    def tune(
        self,
        tokens: int | None = None,
        depth: int = 0,
        *,
        sequences: int = 1,
        dims: Mapping[str, int] | None = None,
        encoder: bool = False,
        seconds: float = 30,
    ) -> tuner.TuningResult:
        """Autotune the kernels of one step for `seconds`, and store the timings in the device's profile."""
        workload = self.create_workload(tokens, depth, sequences, dims, encoder=encoder)
        device = self.executable_cache.require_device("tune")
        options = replace(self.executable_cache.options, kv_length=workload.kv_length)
        self.executable_cache.clear_executables()
        if self._runner:
            self._runner.plan_selector.clear_plans()
        timer = KernelTimer(device.gpu)
        return tuner.tune_kernels(
            workload.graph, device.profile, options, workload.fixed_inputs, timer, seconds, device.add_timings
        )
