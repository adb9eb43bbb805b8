"""What may stand beside a value: a unit or what is counted after it, a statement or a label before it, and a domain.

Other words stay part of the answer, which then equals only a ground truth with the same words.
"""

from collections.abc import Sequence
from itertools import takewhile


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_UNITS = """
    millimeter,mm centimeter,centimetre,cm meter,metre,m kilometer,kilometre,km inch,inches,in foot,feet,ft yard,yd mile
    milligram,mg gram,g kilogram,kg pound,lb ounce,oz milliliter,ml liter,litre,l gallon second,sec,s minute,min
    hour,hr,h day week month year degree,deg radian,rad celsius,c fahrenheit,f percent dollar cent increase decrease"""
_UNIT_NAMES = {name: names.split(",")[0] for names in _UNITS.split() for name in names.split(",")}

_COPULAS = _set("is are was were be")
_VERBS = _COPULAS | _set(
    """it's equal has have had need get got make made cost pay paid earn spend spent take took give gave buy bought sell
    sold save use eat ate read run ran walk travel drive weigh measure contain hold receive obtain find found lose lost
    win won score collect produce bake drink work become remain require charge pick plant contribute"""
)
_FILLERS = _set("a an the so thus hence therefore exactly only about approximately now still him them all")
_QUANTITIES = _set(
    """answer result value final correct right option choice total sum number maximum minimum max min largest smallest
    area length volume price probability average unique solution needed required possible such"""
)
_LINKS = _set("of per in for on at to from with by each every")
_ADVERBS = _set("left remaining altogether total respectively only exactly approximately rounded daily as many more")
# The nouns and units that pass without a plural's ending, and what follows a unit, as in "years old".
_NOUNS = _set(
    """unit square st nd rd th mph j kj w kw n v a k hz pa kpa mpa nm mol ohm usd yuan yen o'clock people person men
    women children sheep fish deer mice teeth dice radii money profit loss time way path length point item piece part
    slice step term digit side place grade floor student apple pizza cake pie cup ball book box bag card coin egg car
    page old long wide tall high deep away older younger longer north south east west 个 元 米 人 天 种"""
)
_DOMAIN = _set(
    """for where with all any every each some is are a an the arbitrary fixed constant constants real reals integer
    integers number numbers natural rational complex positive nonnegative non-negative nonzero in and"""
)
# A subject, an adjective or an option's text cannot be listed, so these two sets hold the words known to be none:
# English's function words, number words and verdicts. The second's may be in a subject, as in "the third day".
_DENYING = _set(
    """no not never none nothing neither nor either or but except unless if else otherwise instead rather than though
    however too without nearly almost least most less lower upper any anything cannot can could may might maybe perhaps
    possibly probably unlikely alternatively plus minus negative squared cubed factorial dozen hundred thousand
    million billion grand wrong incorrect false untrue invalid impossible bad nope fail mistake error doubt guess bound
    reject violate contradict contradiction"""
)
_MODIFYING = _set(
    """must should would above below over under up down beyond around near off out top other half halves twice double
    one two three four five six seven eight nine ten eleven twelve twenty trillion third fourth fifth sixth seventh
    eighth ninth tenth hundredth"""
)


def is_known(word: str) -> bool:
    """Say whether a few letters are a word rather than a product of variables."""
    return word != "an" and any(word in words for words in (_VERBS, _FILLERS, _DOMAIN, _DENYING, _MODIFYING))


def is_neutral(words: Sequence[str]) -> bool:
    """Say whether none of the words denies, hedges, bounds or counts."""
    return not any(_is_in(word, _DENYING) or _is_in(word, _MODIFYING) for word in words)


def may_follow(words: Sequence[str], is_singular: bool = False) -> bool:
    """Say whether the words are a unit or a counted noun ("cups of flour"), or call the value right ("is the sum").

    A noun is listed or is a plural. Where the value `is_singular`, as 1 and a fraction are, it may be any one word.
    """
    phrase = list(takewhile(lambda word: word not in _COPULAS, words))
    predicate = words[len(phrase) + 1 :]
    if len(phrase) < len(words) and not (predicate and (_FILLERS | _QUANTITIES | {"left"}).issuperset(predicate)):
        return False
    if phrase[-1:] in (["squared"], ["cubed"]) and units(phrase):
        phrase.pop()
    if not is_neutral(phrase) or phrase[-1:] in (["max"], ["maximum"], ["minimum"]):
        return False
    noun = [word for word in takewhile(lambda word: word not in _LINKS, phrase) if word not in _ADVERBS]
    if not noun:  # per hour; in total
        return not {"at", "to", "from", "with", "by", "for"}.intersection(phrase[:1])
    is_verb = len(noun) > 1 and noun[0].endswith("s") and not (noun[0].endswith(("ss", "us")) or units(noun[:1]))
    is_listed = _is_in(noun[-1], _NOUNS) or bool(units(noun[-1:]))
    is_plural = noun[-1].endswith("s") and not noun[-1].endswith(("ss", "us", "is", "ths", "wards", "illions"))
    agrees = is_singular and len(noun) == 1 and not noun[0].endswith(("ed", "ing", "ly", "us", "ive", "ble"))
    return len(noun) <= 4 and not is_verb and (is_listed or is_plural or agrees)


def may_precede(words: Sequence[str]) -> bool:
    """Say whether the words only state the value that follows them, as "so Mia needs a total of" does."""
    words = list(words)
    if words[-1:] == ["of"] and words[-2:-1] in (["total"], ["sum"], ["average"]):
        del words[-2:]
    if words[-2:] in (["equal", "to"], ["left", "with"]):
        del words[-2:]
    if words[-1:] in (["min"], ["max"], ["minimum"], ["maximum"]):  # a bound
        return False
    while words and (words[-1] in _FILLERS or words[-1] in _QUANTITIES):
        words.pop()
    return not words or (_is_in(words[-1], _VERBS) and not any(_is_in(word, _DENYING) for word in words))


def is_label(words: Sequence[str]) -> bool:
    """Say whether the words before `=` or `:` name a quantity: one word, or a phrase such as "number of ways"."""
    return is_neutral(words) and (len(words) == 1 or words[0] in _QUANTITIES)


def is_option(words: Sequence[str]) -> bool:
    """Say whether the words after a choice's letter can be its text, and are not said of it, as "is excluded" is."""
    if not words or " ".join(words).startswith(("none of", "all of", "cannot be determined")):
        return True
    is_verb = words[0] in _VERBS or (words[0].endswith("ed") and words[0] != "red")
    return not is_verb and is_neutral([word for word in words if word != "or"])


def is_domain(words: Sequence[str]) -> bool:
    """Say whether the words only tell what the variables range over, as in "for all real x"."""
    return _DOMAIN.issuperset(words)


def units(words: Sequence[str]) -> frozenset[str]:
    """Return the units of measurement among the words after a value, each by its one name."""
    own = takewhile(lambda word: word not in _LINKS - {"per"}, words) if words[1:] else words
    return frozenset(filter(None, (_UNIT_NAMES.get(word) or _UNIT_NAMES.get(word.removesuffix("s")) for word in own)))


def _is_in(word: str, words: frozenset[str]) -> bool:
    """Look a word up without its ending. "Isn't" counts as "not", and "twenty-five" as "five"."""
    word = "not" if word.endswith("n't") else word.rpartition("-")[2]
    return any(word.removesuffix(ending) in words for ending in ("", "s", "ed", "d"))
