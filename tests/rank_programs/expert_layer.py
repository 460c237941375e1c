"""A user's mixture-of-experts layer over ExpertParallel, against the same layer in one process. Arguments: methods."""

import sys

import torch

import xferbench

MAX_TOKENS, HIDDEN, EXPERTS, TOP_K = 40, 96, 6, 3


def layer(exchange, matrices, tokens, ids, weights):
    received = exchange.dispatch(tokens, ids, weights)
    for rows in received.segments():
        exchange.outputs[rows] = sum(
            (received.weights[rows] * (received.ids[rows] == expert)).sum(1, keepdim=True)
            * (received.tokens[rows].float() @ matrices[expert])
            for expert in exchange.local_experts
        )
    return exchange.combine()


def plain_layer(matrices, tokens, ids, weights):
    result = torch.zeros(tokens.shape, dtype=torch.float64)
    for token, (chosen, shares) in enumerate(zip(ids.tolist(), weights.tolist(), strict=True)):
        for expert, weight in zip(chosen, shares, strict=True):
            if 0 <= expert < EXPERTS:
                result[token] += weight * (tokens[token].double() @ matrices[expert].double())
    return result


with xferbench.join_ranks() as group:
    matrices = torch.randn(EXPERTS, HIDDEN, HIDDEN, generator=torch.manual_seed(0)) / HIDDEN**0.5
    torch.manual_seed(1 + group.rank)
    for method in sys.argv[1:]:
        exchange = xferbench.ExpertParallel(
            group, max_tokens=MAX_TOKENS, hidden=HIDDEN, experts=EXPERTS, top_k=TOP_K, method=method
        )
        for count in (MAX_TOKENS, 7 * group.rank, 0, 13):
            weights, ids = torch.rand(count, EXPERTS + 2).topk(TOP_K)
            batch = (torch.randn(count, HIDDEN).bfloat16(), ids - 1, weights)  # with ids -1 and EXPERTS
            found = layer(exchange, *(each.to(group.device) for each in (matrices, *batch)))
            torch.testing.assert_close(found.cpu().double(), plain_layer(matrices, *batch), atol=0.03, rtol=0.01)
        exchange.close()
        print(f"{method} agrees on {group.device.type} with {group.collectives}")
