"""Stands in for a transformers model's `generate` and `forward`, so that decoding is replayed.

`generate` runs as it always does. While it runs, each call of `forward` with one new token and a
dynamic cache goes to the decoder.
"""

import itertools
import threading
import types
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import transformers
from torch import nn

from normcupy._frameworks.torch.private.capture import frame_callback, hooks_of
from normcupy.torch._patch import gaps, static_cache, subclass
from normcupy.torch._patch.capture import CaptureFailed
from normcupy.torch._patch.decoding import Decoder
from normcupy.torch._patch.report import Reporter
from normcupy.torch._patch.static_cache import Buffers, Loan
from normcupy.torch._replay import callers, cuda
from normcupy.torch._replay.interface import NotReplayable, is_on_device
from normcupy.torch._replay.pools import Store

_TENSORS = ("input_ids", "attention_mask", "position_ids", "cache_position")
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_LIBRARIES = (*gaps.TRUSTED, "transformers", "peft", "huggingface_hub", "contextlib")
_DATA = (
    bool, int, float, str, torch.Tensor, transformers.GenerationConfig, transformers.TextStreamer,
    transformers.TextIteratorStreamer,
)  # fmt: skip
_MOST_RECALLS = 2
_KEPT_SHARE = 1 / 16  # Buffers that take more of the GPU's memory are freed after each call.
_SEARCH = "beams and assisted decoding change the cache between steps"


class _Session:
    """This is the state of one call of `generate`."""

    def __init__(self, model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.model: Any = model
        self.obstacle = _SEARCH if _searches(model, kwargs) else None
        self.is_undisturbed = not _may_run_users_code(model, args, kwargs)
        self.loan: Loan | None = None
        self.buffers: Buffers | None = None
        self.place: Any = None  # This is the buffers' device and stream.
        self.recalls = 0


def _searches(model: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the arguments ask for beams or an assistant. This only saves a useless compile."""
    configs = (kwargs.get("generation_config"), model.generation_config)

    def setting(name: str) -> Any:
        found = (kwargs.get(name), *(getattr(each, name, None) for each in configs))
        return next((each for each in found if each is not None), None)

    assists = setting("assistant_model") is not None or setting("prompt_lookup_num_tokens")
    return (setting("num_beams") or 1) > 1 or bool(assists)


def _is_of_a_library(value: Any) -> bool:
    """Whether calling this would run only the code of libraries that leave a model as it is."""
    if isinstance(value, property | classmethod | staticmethod | types.MethodType):
        value = value.fget if isinstance(value, property) else value.__func__
    if isinstance(value, types.FunctionType):
        return gaps.package_of(value.__globals__) in _LIBRARIES
    return not callable(value) or type(value).__module__ == "builtins"


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_data, value))
    return value is None or type(value) in _DATA or static_cache.is_dynamic(value)


def _may_run_users_code(model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether `generate` may run a processor, hook, method or loop of the user's between steps."""
    if hooks_of(model) or kwargs.get("custom_generate") or kwargs.get("trust_remote_code"):
        return True
    tables = (vars(each).values() for each in (model, *type(model).__mro__))
    attributes = itertools.chain.from_iterable(tables)
    return not (_is_data((*args, *kwargs.values())) and all(map(_is_of_a_library, attributes)))


def _why_not(model: Any, cache: Any, kwargs: dict[str, Any]) -> str | None:
    """Says why a step of one token cannot go to the decoder, if that is so."""
    config, mask = model.config.get_text_config(decoder=True), kwargs.get("attention_mask")
    if not model._can_compile_fullgraph:
        return "transformers does not declare that this model can use a static cache"
    if config._attn_implementation not in ("sdpa", "eager"):
        return 'its attention is neither "sdpa" nor "eager"'
    if any(kwargs.get(name, getattr(config, name, False)) for name in _OUTPUTS):
        return "it is asked for attentions, hidden states or router logits"
    if mask is not None and (
        type(mask) is not torch.Tensor
        or mask.is_floating_point()
        or mask.shape != (len(kwargs["input_ids"]), cache.get_seq_length() + 1)
    ):
        return "its attention mask does not have one integer for each token"
    for name, value in kwargs.items():
        is_constant = value is None or type(value) in (bool, int, float, str)
        if not (is_constant or name in _TENSORS or value is cache):
            return f"each step is given {name}"
    return None


def _block_left_out(model: Any) -> str | None:
    """Names a block that is not patched. Dynamo fails inside such a block, and blames its code."""
    decoder = model.get_decoder()  # It only guesses from attributes' names, and may give anything.
    decoding = {*(decoder if isinstance(decoder, nn.Module) else model).modules()}
    for name, each in model.named_modules():
        is_block = isinstance(each, transformers.GradientCheckpointingLayer) and each in decoding
        if is_block and not subclass.stand_in_of(each, "forward"):
            return f"its {name} is not patched"
    return None


class Generate:
    """This stand-in opens a session, in which the blocks record no graphs of their own. Prompts
    seldom repeat their lengths, and a dynamic cache never does."""

    method = "generate"

    def __init__(self, generates: Any, runs: Any, store: Store, reporter: Reporter) -> None:
        """`generates` and `runs` are the classes whose `generate` and `forward` to call."""
        self._generates, self._runs, self._store, self._reporter = generates, runs, store, reporter
        self._decoder, self._local = Decoder(store, reporter), threading.local()
        self._idle: dict[Hashable, Buffers] = {}

    def __deepcopy__(self, memo: Any) -> "Generate":
        return Generate(self._generates, self._runs, self._store, self._reporter.without_report())

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        outer = getattr(self._local, "session", None)
        self._local.session = session = _Session(module, args, kwargs)
        try:
            with callers.generating(), self._store.pausing_blocks():
                return self._generates.generate(module, *args, **kwargs)
        finally:
            self._local.session = outer
            if session.obstacle:
                self._reporter.replayed(f"{session.obstacle.rstrip('.')}.")
            if session.loan:
                session.loan.end()
            buffers, place = session.buffers, session.place
            if buffers and buffers.nbytes < _KEPT_SHARE * cuda.total_memory(place[0]):
                self._idle.setdefault(place, buffers)

    def _loan(self, session: _Session, cache: Any, device: torch.device) -> Loan:
        """Gives the session's loan of this cache, with room for one more token."""
        if loan := session.loan:
            if not loan.is_over and loan.tokens < loan.view.length:
                return loan
            session.recalls += loan.is_over
            loan.end()
            session.loan = loan = None
            if session.recalls >= _MOST_RECALLS:
                raise NotReplayable("other code reads or changes the cache between steps")
        if session.buffers is None:
            session.place = device, cuda.stream_of(device)
            session.buffers = self._idle.pop(session.place, None) or Buffers()
        session.loan = Loan(
            cache, session.buffers, session.model.config.get_text_config(decoder=True)
        )
        return session.loan

    def step(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Gives the result of a call of `forward`, or NotImplemented if it is no step of ours."""
        session = getattr(self._local, "session", None)
        if not session or session.obstacle or session.model is not module:
            return NotImplemented
        result = NotImplemented if args else self._decode(session, kwargs)
        if result is NotImplemented and (loan := session.loan):
            is_given = any(each is loan.cache() for each in (*args, *kwargs.values()))
            if session.obstacle or is_given:  # The blocks could not trace a cache that is on loan.
                loan.end()
        if session.obstacle:
            session.loan = session.buffers = None
        return result

    def _decode(self, session: _Session, kwargs: dict[str, Any]) -> Any:
        tokens: Any = kwargs.get("input_ids")
        module, loan = session.model, session.loan
        name = next((key for key, each in kwargs.items() if static_cache.is_dynamic(each)), None)
        if name is None:
            if not loan:  # Otherwise this is a call of a processor's own.
                session.obstacle = "it has no cache, or one that is not the default kind"
            return NotImplemented
        cache = kwargs[name]
        if (
            not (is_on_device(tokens) and tokens.shape[1:] == (1,) and cache.get_seq_length())
            or not kwargs.get("return_dict")
            or (loan and loan.cache() not in (cache, None))  # Guidance has a cache of its own.
            or torch.is_grad_enabled()
            or frame_callback() is not None
        ):
            return NotImplemented
        try:
            # transformers' own loop gives every step arguments like the first's.
            if not (loan and session.is_undisturbed and loan.cache() is cache):
                if loan and not loan.is_of(cache):
                    loan.end()
                if reason := _why_not(module, cache, kwargs):
                    raise NotReplayable(reason)
            loan = self._loan(session, cache, tokens.device)
            result, status = self._decoder.step(
                module, self._runs.forward, name, loan, kwargs, session.is_undisturbed
            )
        except NotReplayable as error:
            session.obstacle = str(error)
        except CaptureFailed as error:
            session.obstacle = _block_left_out(module) or str(error)
        except torch.OutOfMemoryError:
            session.obstacle = "the GPU has too little memory for a static cache"
            self._store.warn(f"{session.obstacle}.")
        else:
            if status:
                self._reporter.replayed(status)
            return result
        return NotImplemented


class Forward:
    method = "forward"

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        generate: Any = subclass.stand_in_of(module, "generate")
        return generate.step(module, args, kwargs)
