"""Text for the real models."""

PROSE = """\
The harbour was built at the mouth of a slow river, and for most of its history the town has \
been fighting the mud that the river brings down. Every spring the channel moves a little to the \
east. The pilots used to mark it with willow branches, which they cut in March and pushed into \
the banks at low tide. Today a small survey boat does the same work with an echo sounder, \
although the branches are still set out, because the owners of the older boats trust nothing \
else.

Trade reached its height in the 1880s, when more than 400 ships a year arrived with timber and \
coal and left with barley, wool and salted fish. The railway ended that within a generation. \
Goods that had taken three days to reach the capital by sea could now be there by the next \
morning, and the warehouses along the quay were sold one after another. Two of them burned down. \
The largest became a school, then a cinema, and finally the public library.

Visitors often ask why the church stands so far from the water. The answer is that it did not \
move, but the coast did. When the tower was finished, boats could tie up at the foot of the \
churchyard wall, and the iron rings are still there, half hidden by nettles. Between the wall \
and the sea there is now almost a mile of flat green marsh, where sheep graze in summer and \
geese gather in winter. Engineers expect the sea to take some of it back before the end of this \
century."""

# What T5 translates before and after quantising. They were chosen before any was tried.
ENGLISH = [
    "The house is wonderful.",
    "My sister works at a hospital in the city.",
    "We will meet at the station tomorrow morning.",
    "The weather was cold, so the children stayed inside.",
    "Could you please open the window?",
    "The committee approved the new budget on Tuesday.",
    "I have never seen such a beautiful garden.",
    "He bought three apples and a loaf of bread.",
    "The train to Hamburg leaves in ten minutes.",
    "Scientists have discovered a new species of frog.",
    "She reads a book every evening before going to sleep.",
    "Prices rose by four percent last year.",
    "If it rains, the match will be postponed.",
    "Thank you very much for your help.",
    "The museum is closed on Mondays.",
]

PROMPT = "The transformer architecture was introduced"
TEXT = "".join(f"Line {number} of a naïve “test” — costing €{number**3}.\n" for number in range(9))
