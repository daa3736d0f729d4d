"""Group runs into leaderboards, each of which has metrics of the same tokens."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from rnnlab.reporting.leaderboard import Leaderboard, LeaderboardEntry
from rnnlab.reporting.records import Objective, RunRecord


def build_leaderboards(
    records: list[RunRecord], ranked_by: Objective = "static", by_seed: bool = False
) -> list[Leaderboard]:
    """Group `records` by the tokens that `ranked_by` is measured on, and rank each group."""
    groups: dict[object, dict[object, list[RunRecord]]] = defaultdict(lambda: defaultdict(list))
    measured = [record for record in records if record.results["valid"]]
    for record in records:
        peer = record if record.results["valid"] else _find_peer(record, measured or records)
        groups[_get_tokens_key(peer, ranked_by)][frozenset(record.settings.items())].append(record)
    leaderboards = []
    for by_settings in groups.values():
        entries = [LeaderboardEntry(replicates, ranked_by) for replicates in by_settings.values()]
        entries.sort(key=lambda entry: entry.rank)
        if by_seed:
            ranked_records = [record for entry in entries for record in entry.records_by_seed]
            entries = [LeaderboardEntry([record], ranked_by) for record in ranked_records]
        leaderboards.append(Leaderboard(entries, by_seed))
    _name_corpora(leaderboards)
    return leaderboards


def _get_corpus_key(record: RunRecord) -> tuple[str | None, int | None]:
    return record.results.get("data_fingerprint"), record.results["vocab_size"]


def _get_tokens_key(record: RunRecord, ranked_by: Objective) -> object:
    """Return a value that is equal for runs whose objectives can be compared."""
    valid: Any = record.results["valid"] or {}
    signature = valid.get("bleu_signature", "") if ranked_by == "bleu" else ""
    tokens = valid.get("tokens"), valid.get("oov"), record.get_token_limit("valid", ranked_by)
    return _get_corpus_key(record), tokens, signature.partition("|version")[0]


def _find_peer(record: RunRecord, candidates: list[RunRecord]) -> RunRecord:
    """Return the run whose leaderboard `record`, which has no metrics, belongs in; or `record`."""
    peers = [other for other in candidates if _get_corpus_key(other) == _get_corpus_key(record)]
    if not record.results["vocab_size"] and record.run.path.name.isdigit():  # an early failure
        peers = [other for other in candidates if other.results["vocab_size"]]
        peers = [other for other in peers if other.run.path.parent == record.run.path.parent]

    def compute_similarity(other: RunRecord) -> tuple[bool, int]:
        is_sibling = other.run.path.parent == record.run.path.parent
        return is_sibling, len(other.settings.items() & record.settings.items())

    return max(peers, key=compute_similarity, default=record)


def _name_corpora(leaderboards: list[Leaderboard]) -> None:
    """Name each corpus by the fewest path components that make it unique, to omit private ones."""
    corpora = [leaderboard.corpus_metadata["corpus"] or "no corpus" for leaderboard in leaderboards]
    paths = [corpus if isinstance(corpus, list) else [corpus] for corpus in corpora]
    all_parts = {Path(path).parts for group in paths for path in group}

    def shorten_path(path: str) -> str:
        parts, length = Path(path).parts, 1
        while any(other != parts and other[-length:] == parts[-length:] for other in all_parts):
            length += 1
        return str(Path(*parts[-length:])) if Path(path).is_absolute() else path

    for leaderboard, group in zip(leaderboards, paths, strict=True):
        leaderboard.corpus_name = " + ".join(map(shorten_path, group))
    counts = Counter(leaderboard.title for leaderboard in leaderboards)
    for number, leaderboard in enumerate(leaderboards, 1):
        if counts[leaderboard.title] > 1:  # the file was edited, or is split or scored differently
            leaderboard.corpus_name += f" (table {number})"
