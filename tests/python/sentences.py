"""What T5 translates before and after quantising. They were chosen before any was tried."""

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
