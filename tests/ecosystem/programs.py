"""Small seeded uses of packages that are written for MLX: `python programs.py NAME RESULTS.npz`."""

import os
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return mx.array(RANDOM.standard_normal(shape, np.float32))


def whisper():
    from mlx_whisper import audio, decoding
    from mlx_whisper import whisper as models

    sizes = models.ModelDimensions(80, 50, 32, 2, 2, 51865, 32, 32, 2, 2)
    model = models.Whisper(sizes, mx.float32)
    mel = audio.log_mel_spectrogram(normal(16000) / 10)
    options = decoding.DecodingOptions(language="en", sample_len=6, fp16=False)
    result = decoding.decode(model, mel, options)
    return [mel, result.audio_features, mx.array(result.tokens)]


def vlm():
    from mlx_vlm.models import idefics2

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = idefics2.ModelConfig(
        idefics2.TextConfig("mistral", vocab_size=64, **sizes),
        idefics2.VisionConfig("idefics2", image_size=32, patch_size=8, **sizes),
        idefics2.PerceiverConfig("idefics2", 2, 1, 16, 2, 4),
        "idefics2",
        image_token_id=63,
    )
    tokens, seen = mx.array([[1, 63, 63, 63, 63, 7, 9]]), mx.ones((1, 1, 32, 32), mx.bool_)
    model = idefics2.Model(config)
    return [model(tokens, normal(1, 1, 3, 32, 32), None, pixel_attention_mask=seen).logits]


def vlm_upsampling_and_delta_rule():
    from mlx_vlm.models.interpolate import resize_bilinear
    from mlx_vlm.models.qwen3_5 import gated_delta

    q, k, v = (normal(1, 70, 2, 32) / 6 for _ in "qkv")
    gates = [normal(1, 70, 2), normal(1, 70, 2), normal(2), normal(2)]

    def outputs(values):
        return gated_delta.gated_delta_update(q, k, values, *gates)[0]

    image = normal(1, 3, 5, 7)
    return [mx.compile(outputs)(v), resize_bilinear(image, (8, 4))]


def audio():
    from mlx_audio import dsp
    from mlx_audio.codec.models.snac.snac import SNAC

    model = SNAC(8000, 8, [2, 4], None, 32, [4, 2], None, 32, 4, [2, 1], noise=False)
    signal = normal(1, 1, 256)
    decoded, codes = model(signal)
    spectra = dsp.stft(signal[0, 0], 32, 8)
    return [decoded, *codes, spectra, dsp.istft(spectra.T, 8, 32)]


def embeddings():
    from mlx_embeddings.models import bert

    model = bert.Model(bert.ModelArgs("bert", 2, 2, 32, 64, 16, vocab_size=50)).eval()
    tokens = mx.array(RANDOM.integers(0, 50, (3, 9)))
    return [model(tokens, attention_mask=(tokens > 5).astype(mx.int32)).text_embeds]


def mflux():
    from mflux.models.flux.model.flux_transformer.embed_nd import EmbedND
    from mflux.models.flux.model.flux_transformer.single_block_attention import SingleBlockAttention
    from mflux.models.flux.model.flux_vae.vae import VAE

    angles = EmbedND()(mx.array(RANDOM.integers(0, 8, (1, 4, 3))))
    return [SingleBlockAttention()(normal(1, 4, 3072), angles), VAE().decode(normal(1, 16, 1, 1))]


def keras():
    os.environ["KERAS_BACKEND"] = "mlx"
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(4, 3, activation="relu"),
            layers.BatchNormalization(),
            layers.MaxPooling2D(),
            layers.Reshape((3, 12)),
            layers.LSTM(6),
            layers.Dropout(0.25),
            layers.Dense(3),
        ]
    )
    model.compile(
        "sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["acc"]
    )
    x, y = np.array(normal(16, 8, 8, 1)), RANDOM.integers(0, 3, 16)
    history = model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0).history
    return [history["loss"], history["acc"], model.predict(x, verbose=0)]


def pytensor():
    import pytensor
    import pytensor.tensor as pt

    a, b = pt.fmatrix("a"), pt.fvector("b")
    # Not symmetric: PyTensor would choose a Cholesky solve, which it cannot lower to MLX.
    solved = pt.linalg.solve(a + 4 * pt.eye(4, dtype="float32"), b)
    cost = pt.logsumexp(pt.set_subtensor(solved[[1, 2]], 0.5)) + pt.tanh(a[[0, 2]]).sum()
    outputs = [cost, *pytensor.grad(cost, [a, b]), pt.sort(b), pt.arange(4) * b]
    return pytensor.function([a, b], outputs, mode="MLX")(
        np.array(normal(4, 4)), np.array(normal(4))
    )


def data():
    import mlx.data

    samples = [{"x": np.array(normal(3))} for _ in range(6)]
    stream = mlx.data.buffer_from_vector(samples).to_stream().key_transform("x", abs).batch(3)
    layer = nn.Linear(3, 2)
    return [layer(mx.array(batch["x"])) for batch in stream]


def llguidance():
    """mlx-vlm's constrained decoding, whose matcher writes into an array's own memory."""
    import llguidance
    from mlx_vlm.structured import LLGuidanceLogitsProcessor

    tokenizer = llguidance.LLTokenizer("byte")
    constrain = LLGuidanceLogitsProcessor(
        llguidance.grammar_from("regex", "[0-9]{3}-[a-f]{2}"), tokenizer
    )
    tokens = [0]
    for _ in range(6):
        tokens.append(constrain(mx.array(tokens), normal(1, tokenizer.vocab_size)).argmax().item())
    assert bytes(tokens[1:4]).isdigit()
    return [tokens]


def einops():
    from einops import einsum, pack, rearrange, reduce
    from einops.array_api import repeat

    x = normal(2, 6, 4)
    return [
        rearrange(x, "b (h w) c -> b h (c w)", h=2),
        reduce(x, "b (h 2) c -> h c", "max"),
        repeat(x, "b n c -> b n c 3"),
        einsum(x, x, "b i c, b j c -> b i j"),
        pack([x, x[:, 0]], "b * c")[0],
    ]


PROGRAMS = [whisper, vlm, vlm_upsampling_and_delta_rule, audio, embeddings, mflux, keras, pytensor]
PROGRAMS += [data, llguidance, einops]

if __name__ == "__main__":
    mx.set_default_device(mx.cpu)
    mx.random.seed(0)
    results = globals()[sys.argv[1]]()
    wide = [
        a.astype(mx.float32) if str(getattr(a, "dtype", "")).endswith("bfloat16") else a
        for a in results
    ]
    np.savez(sys.argv[2], *map(np.array, wide), library=mx.__name__)
