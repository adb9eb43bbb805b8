"""What may stand beside a value: a unit or a counted noun after it, a statement before it, and its variables' domain.

Each word gets the letter of its class, and a phrase is allowed if those letters have one of a few shapes. A phrase of
any other shape stays part of the answer, which then equals only a ground truth with the same words.
"""

# ruff: noqa: SIM905 - lists of words are easier to read as text

import re
from collections.abc import Sequence
from itertools import pairwise

NUMBER = "#"
"""Stands for a number among words."""
FORMULA = "$"
"""Stands for any other formula among words."""

_MEASURES = """
    millimeter,millimetre,mm centimeter,centimetre,cm meter,metre,m kilometer,kilometre,km decimeter,dm inch,inches,in
    foot,feet,ft yard,yd mile,mi acre hectare,ha milligram,mg gram,g kilogram,kilo,kg pound,lb ounce,oz ton,tonne
    milliliter,millilitre,ml,cc liter,litre,l gallon,gal quart,qt pint cup teaspoon,tsp tablespoon,tbsp
    millisecond,ms second,sec,s minute,min hour,hr,h day week,wk month year,yr degree,deg radian,rad percent,pct
    dollar,usd cent euro,eur yuan,rmb yen rupee,rs joule,j kilojoule,kj watt,w kilowatt,kw newton,n volt,v ampere,amp
    ohm pascal,pa kpa hertz,hz khz mhz kelvin mole,mol calorie,cal kcal ev kwh atm byte kb mb gb nanometer,nm mpa
    celsius,c fahrenheit,f north south east west increase decrease profit,gain loss
"""
MEASURE_OF = {name: names.split(",")[0] for names in _MEASURES.split() for name in names.split(",")}
"""The one name of each unit of measurement, or direction. Two values are unequal if they have different ones."""
UNIT_LETTERS = frozenset("mgshlLJWNVAKCF")
"""These are units when they are typeset as text."""
BARE_UNITS = frozenset("mm cm km kg ft yd lb lbs oz ml mph kph sq hr hrs min sec deg rad st nd rd th".split())
"""These are units even when they are typeset as variables, and right behind a digit."""

_CLASSES = {
    # Units and nouns that are not regular plurals.
    "U": """unit square sq cubic cu mph kph rpm k st nd rd th o'clock people person men man women woman children
        child sheep fish deer mice geese teeth dice cattle oxen pence staff series species way time point item piece
        part slice step solution root pair set case move turn game term digit side place grade floor student apple
        ball book box bag card coin egg car page night morning money radii foci
        个 元 米 厘米 千米 人 天 种 岁 度 次 秒 分钟 小时""",
    # What may follow a value, with or without a unit.
    "A": """old long wide tall high deep away apart ago later earlier remaining respectively apiece more fewer extra
        longer shorter older younger faster slower as many much daily weekly monthly yearly today rounded""",
    # What may stand on either side of it.
    "E": "exactly only approx approximately total altogether overall all now left",
    "O": "of per /",
    "D": "the a an each every both his her their its my our your this these that",
    "P": "in for on",
    "T": "at to from with by after during into",
    "B": "is are was were",
    "V": """be been it's that's there's equal has have had need get got gotten make made cost pay paid earn spend
        spent take took taken give gave given buy bought sell sold save use eat ate eaten read run ran walk travel
        drive drove weigh measure contain hold held own owe receive obtain find found leave keep kept lose lost win
        won score collect produce bake drink drank work last yield become became remain require charge bring brought
        pick plant write wrote mean catch caught see saw add do did play cover donate raise gain carry carried watch
        send sent contribute sleep slept complete count order draw drew grow grew wash put ride rode consume serve
        purchase paint climb want fit burn deliver invite reach fill cut swim swam finish cook harvest teach build
        built go went come came worth""",
    "C": "so thus hence therefore then finally still just him them us",
    # What a value may be the size of, as in "a total of 12".
    "M": "sum average price rate speed length distance weight height area volume amount balance salary probability",
    # What a right answer may be said to be.
    "R": """answer result value final correct right unique needed required possible maximum minimum max largest
        smallest greatest option choice such number""",
    "Q": "squared cubed",
    # What may name a thing at a distance ("the third day"), and is no noun or unit beside a value.
    "x": """between among above below over under up down beyond within around near past before until since off out
        can would should some other others also half twice double triple one two three four five six seven eight
        nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty thirty forty
        fifty sixty seventy eighty ninety third fourth fifth sixth seventh eighth ninth tenth twelfth greater larger
        smaller higher top""",
    # What is no name or noun anywhere, although an unknown word in its place would be taken for one.
    "X": """no not non never none nothing nobody neither nor either or but except unless if whether else otherwise
        instead rather than versus vs although though however yet too whereas without besides nearly almost against
        onward upward downward least most less lower upper any anything something cannot could may might maybe
        perhaps possibly probably likely unlikely alternatively sometimes plus minus negative halve factorial modulo
        mod dozen hundred thousand million billion trillion lakh crore hundredth thousandth millionth wrong
        incorrect false invalid impossible fail mistake error doubt guess bound exceed exclude excluding reject
        violate contradict contradiction""",
}
_CLASS_OF = {word: letter for letter, words in _CLASSES.items() for word in words.split()}
_VERB_NOUNS = {f"{verb}s" for verb in _CLASSES["V"].split()}  # plants, drinks, wins
_VERBS_WITH_PREPOSITION = (("equal", "to"), ("comes", "to"), ("amounts", "to"), ("left", "with"), ("simplifies", "to"))
_ADJECTIVE_ENDINGS = ("ed", "ing", "ly", "us", "ive", "able", "ible", "ish", "ful", "less", "ward")
MAX_WORDS = 24

_AFTER = re.compile(
    r"(?:[wAUMR]{0,3}(?:UQ?|N))?"  # red marbles; square meters
    r"(?:A"  # old; left
    r"|OD?[wNUMAR]{1,3}Q?"  # per hour; of a cup
    r"|Dw?U"  # every day
    r"|[PT](?:D[wNUMA]{1,3}|w?[NUM]|A)"  # at the market; in total
    r"|(?:(?<=[NU])P|P[DO]+)#w?[NU]"  # in 2 rows
    r"){0,4}"
    r"(?:B[DARU]*[ARU]"  # is the only solution
    r"|(?<=[NU])(?:[PTV]|B(?<=NB))(?:[wVCNUMADOPT]|(?<=[DP])x(?!$))*"  # (ways) to arrange the two books
    r")?"
)
_BEFORE = re.compile(
    r"(?:(?![#,])(?:[wxCNUMAERODPTBV,$]|#(?=w?[NU])|(?<=[OPT])#)*[BV][CE]{0,2}"  # after 3 days, Mia will have
    r"|(?:C|P?E),?)?"  # therefore; in total
    r"(?:D?[RU]*R|E|D?[ER]?[EMV]O)?:?"  # the answer; exactly; a total of
)
_DOMAIN = frozenset(
    """for where with all any every each some is are a an the arbitrary fixed constant constants real reals integer
    integers number numbers natural rational complex positive nonnegative nonzero non negative in and $""".split()
)
_POINTERS = frozenset("see as shown given boxed box in the above it is answer value result this that".split())
_ADDING = frozenset(("other", "another", "also", "alternatively", "case"))
_CONCLUDING = frozenset(("so", "thus", "hence", "therefore", "total", "sum", "final", "answer"))
_CORRECTING = frozenset(("but", "wait", "actually", "instead", "rather", "mistake", "wrong", "correction"))
_STOCK_OPTIONS = ("none of the above", "none of these", "all of the above", "cannot be determined", "no solution")


def is_known(word: str) -> bool:
    return word in _CLASS_OF or word in MEASURE_OF


def may_follow(words: Sequence[str], is_singular: bool = False) -> bool:
    """Say whether the words leave the value before them as it is. After 1 or a fraction, a noun `is_singular`."""
    if is_singular and len(words) == 1 and _class(words[0]) == "w":
        return not words[0].endswith(_ADJECTIVE_ENDINGS)
    classes = "".join("N" if word in _VERB_NOUNS else _class(word) for word in words).replace("E", "A")
    if words and words[-1] in ("in", "a", "each"):  # inches, amperes, and "5 dollars each"
        classes = classes[:-1] + ("A" if words[-1] == "each" else "U")
    return len(words) <= MAX_WORDS and _AFTER.fullmatch(classes) is not None


def may_precede(words: Sequence[str]) -> bool:
    """Say whether the words only state the value that follows them."""
    if tuple(words[-2:]) in _VERBS_WITH_PREPOSITION:
        words = [*words[:-2], "is"]
    is_hedged = ("can", "be") in pairwise(words)
    return len(words) <= MAX_WORDS and not is_hedged and _BEFORE.fullmatch(_classes(words)) is not None


def is_verb(word: str) -> bool:
    return _class(word) in "BV"


def is_name(words: Sequence[str]) -> bool:
    """Say whether the words can name a thing, as a label before `=` does."""
    return set(_classes(words)).isdisjoint("xXQ")


def is_option(words: Sequence[str]) -> bool:
    """Say whether the words after a choice's letter can be its text, and are not said of it, as "is excluded" is."""
    if not words or " ".join(words) in _STOCK_OPTIONS:
        return True
    is_participle = words[0].endswith("ed") and words[0] not in ("red", "unchanged", "undefined")
    opens_with_verb = is_verb(words[0]) or (_class(words[0]) == "N" and len(words) > 1)
    return is_name([word for word in words if word != "or"]) and not (is_participle or opens_with_verb)


def is_domain(words: Sequence[str]) -> bool:
    """Say whether the words only tell what the variables range over, as in "for all real x"."""
    return _DOMAIN.issuperset(words)


def points_to_box(words: Sequence[str]) -> bool:
    return bool(words) and _POINTERS.issuperset(words)


def adds_a_value(between: Sequence[str]) -> bool:
    """Say whether the words between two boxes make the second a further value, as "and the other is" does."""
    is_final = corrects(between) or not _CONCLUDING.isdisjoint(between)
    return len(between) <= MAX_WORDS // 2 and not is_final and not _ADDING.isdisjoint(between)


def corrects(between: Sequence[str]) -> bool:
    """Say whether the words between two boxes take the first one back."""
    return len(between) <= MAX_WORDS and not _CORRECTING.isdisjoint(between)


def measures(words: Sequence[str]) -> set[str]:
    """Return the units of measurement that directly follow a value, each by its one name."""
    names = set()
    for index, word in enumerate(words):
        if _class(word) in "PT" and index + 1 < len(words):
            break
        if name := MEASURE_OF.get(word) or MEASURE_OF.get(word.removesuffix("s")):
            names.add(name)
    return names


def _classes(words: Sequence[str]) -> str:
    return "".join(map(_class, words))


def _class(word: str) -> str:
    """Return the word's letter in `_CLASSES`, or else N for a regular plural and w for any other word."""
    if word in (NUMBER, FORMULA, ",", ":"):
        return word
    if word in _CLASS_OF:
        return _CLASS_OF[word]
    if word in MEASURE_OF or word.removesuffix("s") in MEASURE_OF:
        return "U"
    if word.endswith("n't") or not word.replace("'", "").isalpha():
        return "X"
    for ending in ("s", "ed", "d"):
        stem = _CLASS_OF.get(word.removesuffix(ending), "")
        if stem in ("V", "x", "X") or (stem == "U" and ending == "s"):
            return stem
    return "N" if word.endswith("s") and not word.endswith(("ss", "us", "is", "'s")) else "w"
