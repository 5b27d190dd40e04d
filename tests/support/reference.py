"""What a build should give, in plain single-process Python that shares no code with the library."""

import xxhash

MASK = 2**64 - 1


def _scramble(value):
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & MASK
    return value ^ value >> 31


def child(parent, ordinal):
    return _scramble(_scramble((ordinal + 1) * 0x9E3779B97F4A7C15 & MASK) ^ parent)


def record_id(name, row, input_number=0):
    return child(xxhash.xxh3_64_intdigest(f"{input_number}/{name}".encode()), row)


def draw(identity, label, seed=0):
    key = xxhash.xxh3_64_intdigest(f"{label}/{seed}".encode())
    return _scramble(_scramble(identity ^ key) + key & MASK)


def cut(records, rule, size_of):
    ((kind, amount),) = rule.items()
    if kind == "rows":
        return [records[start : start + amount] for start in range(0, len(records), amount)]
    chunks = []
    if kind == "count":
        for left in range(amount, 0, -1):
            size = -(-len(records) // left)
            chunks, records = [*chunks, records[:size]], records[size:]
        return [chunk for chunk in chunks if chunk]
    for record in records:
        if chunks and sum(size_of(each, kind) for each in [*chunks[-1], record]) <= amount:
            chunks[-1].append(record)
        else:
            chunks.append([record])
    return chunks


def arrange(identified, *, seed, shuffle, splits, chunk, size_of):
    """Each split's chunks, from (id, record) pairs in input order."""
    if shuffle:
        identified = sorted(identified, key=lambda pair: draw(pair[0], "shuffle", seed))
    result, low, rest = {}, 0, identified
    for name, rule in splits.items():
        if "fraction" in rule:
            low += rule["fraction"]
            result[name] = cut([r for i, r in rest if draw(i, "split") / 2**64 < low], chunk, size_of)
            rest = [(i, r) for i, r in rest if draw(i, "split") / 2**64 >= low]
    rest = [record for _, record in rest]
    for name, rule in splits.items():
        if "rows" in rule:
            result[name] = cut(rest[: rule["rows"]], chunk, size_of)
        elif "chunks" in rule:
            result[name] = cut(rest, chunk, size_of)[: rule["chunks"]]
        else:
            continue
        rest = rest[sum(map(len, result[name])) :]
    result["train"] = cut(rest, chunk, size_of)
    return {name: chunks for name, chunks in result.items() if chunks}
