"""The plan, made in one process from arrays of all the records. The partitioned planner must give the same."""

from bisect import bisect_left, insort
from itertools import islice, pairwise

import numpy as np

from shardwright.core import ids
from shardwright.core.records.offsets import offsets_of, under_ceiling

WINDOW = 16384


def plan(recipe, ledger, published, token_bytes, is_stream, window=WINDOW):
    """The chunks, and the figures of the mix and of packing. `ledger` has a column `input` too."""
    records = np.arange(len(ledger["id"]))
    if recipe.dedup:
        records = first_occurrences(ledger["key"], published)
    chunks, figures = {name: [] for name in recipe.splits}, {"mix": {}, "pack": {}}
    counted = [name for name, split in recipe.splits.items() if split.counted]
    for owner, own in into_splits(recipe, ledger, records).items():
        own_ids = ledger["id"][own]
        if recipe.mix and recipe.mix.covers(owner):
            own, own_ids, figures["mix"][owner] = mix(recipe, ledger, own, mix_total(recipe, owner))
        if recipe.shuffle:
            own = own[np.argsort(ids.draw(own_ids, "shuffle", recipe.seed), kind="stable")]
        rows, sizes, tokens = rows_of(recipe.pack, ledger, own, token_bytes, window, figures["pack"])
        cutter = Cutter(recipe.chunk, len(rows), sizes, tokens, is_stream)
        for name in [*counted, owner] if recipe.splits[owner].is_rest else [owner]:
            cuts = cutter.take(recipe.splits[name].rows, recipe.splits[name].chunks) if rows else []
            chunks[name] = [(rows[start:stop], int(sizes[start:stop].sum()), *rest) for start, stop, *rest in cuts]
    return [(name, *chunk) for name, own in chunks.items() for chunk in own], figures


def first_occurrences(hashes, published):
    every = np.concatenate([published, hashes])
    order = np.lexsort((every[:, 1], every[:, 0]))
    ranked = every[order]
    is_first = np.ones(len(every), np.bool_)
    is_first[1:] = (ranked[1:] != ranked[:-1]).any(axis=1)
    kept = np.sort(order[is_first]) - len(published)
    return kept[kept >= 0]


def into_splits(recipe, ledger, records):
    splits, inputs = recipe.splits, [each.name for each in recipe.inputs]
    whole = {name: list(map(inputs.index, split.inputs)) for name, split in splits.items() if split.inputs}
    owners = ledger["input"][records]
    others = records[~np.isin(owners, [number for numbers in whole.values() for number in numbers])]
    fractions = {name: split for name, split in splits.items() if split.fraction}
    names = [*fractions, *(name for name, split in splits.items() if split.is_rest)]
    by = next((split.by for split in fractions.values()), None)
    hashed = ledger["key"][others, 0] if by else ledger["id"][others]
    uniform = (ids.draw(hashed, "split") >> np.uint64(11)) * 2.0**-53
    ends = np.cumsum([split.fraction for split in fractions.values()])
    choice = np.minimum(np.searchsorted(ends, uniform, side="right"), len(names) - 1)
    shared = {name: others[choice == number] for number, name in enumerate(names)}
    return shared | {name: records[np.isin(owners, numbers)] for name, numbers in whole.items()}


def mix_total(recipe, name):
    rule, rest = recipe.mix, 1 - sum(split.fraction or 0 for split in recipe.splits.values())
    shares = {n: 0 if each.inputs else each.fraction or rest for n, each in recipe.splits.items() if not each.counted}
    mixed_share = sum(share for each, share in shares.items() if rule.covers(each)) if rule.splits else 1
    return rule.total and max(round(rule.total * shares[name] / (mixed_share or 1)), 1)


def mix(recipe, ledger, records, total):
    rule, weights = recipe.mix, [each.weight or 0 for each in recipe.inputs]
    members = [records[ledger["input"][records] == number] for number in range(len(weights))]
    amounts = [ledger["tokens"][each] if rule.by == "tokens" else np.ones_like(each) for each in members]
    available = np.array([each.sum() for each in amounts])
    present = (available > 0) & (np.array(weights) > 0)
    if not present.any():
        return records[:0], np.empty(0, np.uint64), []
    shares = np.array(weights) * present / np.dot(weights, present)
    one_pass = available[present] / shares[present]
    most = int(np.floor(one_pass.min() + 1e-6))
    if rule.exhausted == "stop":
        quotas = np.minimum(apportion(min(total or most, most), shares), available)
    elif total:
        quotas = apportion(total, shares)
    else:
        quotas = np.maximum(apportion(round(one_pass.max()), shares), available)

    taken, record_ids, progress, report = [], [], [], []
    for number in np.flatnonzero(present).tolist():
        own_ids = ledger["id"][members[number]]
        places, repeats = take(amounts[number], int(quotas[number]), ids.draw(own_ids, "mix", recipe.seed))
        sizes = amounts[number][places]
        taken.append(members[number][places])
        record_ids.append(np.where(repeats, ids.child(ids.draw(own_ids[places], "repeat"), repeats), own_ids[places]))
        progress.append((np.cumsum(sizes) - sizes / 2) / max(sizes.sum(), 1))
        passes = round(float(sizes.sum() / available[number]), 4)
        report.append((number, int(sizes.sum()), passes, int(np.count_nonzero(repeats))))
    order = np.argsort(np.concatenate(progress), kind="stable")
    return np.concatenate(taken)[order], np.concatenate(record_ids)[order], report


def apportion(total, shares):
    exact = shares * total
    quotas = np.floor(exact).astype(np.int64)
    quotas[np.argsort(quotas - exact, kind="stable")[: total - quotas.sum()]] += 1
    return quotas


def take(amounts, quota, draws):
    passes, remainder = divmod(quota, int(amounts.sum()))
    order = np.argsort(draws, kind="stable")
    before = np.cumsum(amounts[order]) - amounts[order]
    partial = np.sort(order[before < remainder])
    places = np.concatenate([np.tile(np.arange(len(amounts)), passes), partial])
    return places, np.arange(len(places)) // len(amounts)


def rows_of(rule, ledger, records, token_bytes, window, figures):
    """Each row as a list of (record, start, length), and the rows' sizes and tokens."""
    lengths = ledger["tokens"][records]
    if rule is None:
        sizes = lengths * token_bytes[0] if token_bytes else ledger["size"][records]
        return [[(record, None, None)] for record in records.tolist()], sizes, lengths
    overlong = lengths > rule.length
    kept = np.where(overlong, {"drop": 0, "truncate": rule.length}.get(rule.overlong, lengths), lengths)
    arranged = concat(kept, rule.length) if rule.strategy == "concat" else best_fit(kept, rule.length, window)
    document, start, length, edges = arranged
    segments = list(zip(records[document].tolist(), start.tolist(), length.tolist(), strict=True))
    rows = [segments[first:stop] for first, stop in pairwise(edges)]
    filled = np.diff(offsets_of(length)[edges]) if rule.pad_id is None else np.full(len(rows), rule.length)
    for name, amount in {
        "tokens": kept.sum(),
        "padding": len(rows) * rule.length - kept.sum(),
        "overlong_documents": overlong.sum(),
        "dropped_tokens": lengths.sum() - kept.sum(),
        "empty_documents": (lengths == 0).sum(),
    }.items():
        figures[name] = figures.get(name, 0) + int(amount)
    return rows, filled * token_bytes[0] + np.diff(edges) * token_bytes[1], filled


def concat(lengths, size):
    offsets = offsets_of(lengths)
    row_starts = np.append(np.arange(0, offsets[-1], size), offsets[-1])
    cuts = np.union1d(offsets, row_starts)
    document = np.searchsorted(offsets, cuts[:-1], side="right") - 1
    return document, cuts[:-1] - offsets[document], np.diff(cuts), np.searchsorted(cuts, row_starts)


def best_fit(lengths, size, window):
    counts = -(-lengths // size)
    document = np.repeat(np.arange(len(lengths)), counts)
    start = (np.arange(len(document)) - offsets_of(counts)[document]) * size
    length = np.minimum(lengths[document] - start, size)
    row = np.empty(len(document), np.int64)
    for first in range(0, len(document), window):
        open_rows = []
        for segment in (first + np.argsort(-length[first : first + window], kind="stable")).tolist():
            tightest = bisect_left(open_rows, (length[segment], 0))
            room, row[segment] = open_rows.pop(tightest) if tightest < len(open_rows) else (size, segment)
            if room > length[segment]:
                insort(open_rows, (room - length[segment], row[segment]))
    order = np.argsort(row, kind="stable")
    return document[order], start[order], length[order], offsets_of(np.unique(row, return_counts=True)[1])


class Cutter:
    """A cut is its first row and its stop, the rows that begin in it, the tokens that it skips, and its tokens."""

    def __init__(self, rule, rows, sizes, tokens, is_stream):
        self.rule, self.total, self.sizes, self.tokens = rule, rows, offsets_of(sizes), offsets_of(tokens)
        self.through_documents = is_stream and rule.tokens is not None
        self.row = self.token = 0

    def take(self, rows, chunks):
        stop = min(self.row + rows, self.total) if rows else self.total
        return list(islice(self.exact_tokens(stop) if self.through_documents else self.whole_rows(stop), chunks))

    def whole_rows(self, stop):
        rule, start = self.rule, self.row
        if rule.rows:
            edges = [*range(start, stop, rule.rows), stop]
        elif rule.count:
            each, extra = divmod(stop - start, rule.count)
            edges = [start + n * each + min(n, extra) for n in range(min(rule.count, stop - start) + 1)]
        else:
            edges = under_ceiling(self.tokens if rule.tokens else self.sizes, rule.tokens or rule.bytes, start, stop)
        for start, end in pairwise(edges):
            self.row = end
            yield start, end, end - start, 0, int(self.tokens[end] - self.tokens[start])

    def exact_tokens(self, stop):
        offsets, end = self.tokens, int(self.tokens[stop])
        while self.token < end or self.row < stop:
            row, token = self.row, self.token
            self.token = min(token + self.rule.tokens, end)
            self.row = stop if self.token == end else max(row, int(np.searchsorted(offsets, self.token)))
            first = row - 1 if offsets[row] > token else row
            yield first, self.row, self.row - row, token - int(offsets[first]), self.token - token
