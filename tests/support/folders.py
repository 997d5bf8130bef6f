"""Small tokenizers, saved in the ways that published models differ."""

import io
import json
import time

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.tokenizer.text import piece_cache
from kvtier.actors.tokenizer.text.piece_cache import PieceCache
from kvtier.runtime.keys import Namespace

CORPUS = [
    "Hello world, the capital of France is Paris. 12 + 345 = 357",
    "user assistant system a b c  \n",
] * 9
CHATML = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WITH_TOOLS = "{{ tools | tojson }}" + CHATML


def write(folder, name, **fields):
    """Adds to a JSON file."""
    file = folder / name
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | fields))


def byte_level(folder, **config):
    """As Llama 3's and Qwen's. Ids 0 to 2 are `<|endoftext|>`, `<|im_start|>` and `<|im_end|>`."""
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(piece_cache._KNOWN_PATTERNS[1]), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=316,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": CHATML}
    write(folder, "tokenizer_config.json", **usual | config)
    return tokenizer


def llama2(folder, **config):
    """As transformers 4 converted it. Ids 0 to 2 are `<unk>`, `<s>` and `</s>`; 3 to 258 are bytes."""
    merges = [("▁", "H"), ("e", "l"), ("▁H", "el"), ("l", "o"), ("▁Hel", "lo"), ("▁", "w"), ("▁", "a")]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *map("".join, merges)]
    names += "▁Habcdefghijklmnopqrstuvwxyz.,"
    vocabulary = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    )
    tokenizer.add_special_tokens(names[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    write(folder, "tokenizer_config.json", tokenizer_class="LlamaTokenizer", chat_template=CHATML, **config)


def sentencepiece_only(folder, **config):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    write(folder, "tokenizer_config.json", tokenizer_class="LlamaTokenizer", chat_template=CHATML, **config)


def in_pieces(tokenizer, text, add_special_tokens):
    """The text's tokens by way of a piece cache, which must give the same when it has seen the text."""
    pieces = PieceCache(tokenizer.encode, TenantRegistry())
    first, again = (pieces.encode(Namespace(), time.monotonic(), text, add_special_tokens) for _ in range(2))
    assert tokenizer.splits_between_words and first == again
    return first
