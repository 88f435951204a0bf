from hrnfast.ops import plain


def backend_for(scores, plan):
    return plain


use_backend = None
