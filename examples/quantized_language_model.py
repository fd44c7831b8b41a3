"""What each recipe costs SmolLM2-135M on a B200. It needs transformers, and downloads the model."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import fakelowp as fl

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The river rises in the hills north of the town, and for its first ten miles it is hardly more"
    " than a stream. Mills once stood along its banks, and the weirs that fed them can still be"
    " seen. Below the old stone bridge the valley widens, and in a wet winter the meadows flood."
)


def divergence(outputs, baseline):
    ours, theirs = (y.logits.log_softmax(-1) for y in (outputs, baseline))
    return (theirs.exp() * (theirs - ours)).sum(-1).mean()


model = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
recipes = "fp8-row", "mxfp8", "int8", "int4-g32", "nvfp4", "mxfp4"
profiles = [fl.get_profile("b200").quantized(recipe, skip=["lm_head"]) for recipe in recipes]
print(fl.sweep(model, tokens, profiles=profiles, metric=divergence))
