"""What the built-in scorers take for a response's final answer, and when that equals the ground truth."""

import random
from fractions import Fraction

import pytest

from rlmega.rewards.scorers import BUILT_IN, geo3k, gsm8k, math, sorting, sums

ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"

# A ground truth, answers that are it, and answers that are not.
VALUES = [
    ("64", ["64.0", "064", "+64", "x = 64", "2^6", "2^{6}", "m+n=64", r"\text{64}", r"\mathbf{64}", "8 \\times 8 = 64"],
           ["6", "4", "-64", "64.0000001", "64x", "64, 61", "61 or 64", "6 4", "60 4", "64^2", "64i", "x > 64",
            "not 64", "64 or more", "more than 64", "64 million", "64 squared", r"\pm 64", "[64, 65]", r"x \ne 64"]),
    ("5", [r"5 \text{ cm}", r"5\,\mathrm{m}^2", r"5\text{ m/s}", "5 cm", "5cm", "5 m", "5 square units", r"\$5",
           "5 km/h",
           r"5^{\text{th}}", "5th", "5 cm²", r"5^\circ", r"\sqrt{25}", r"\log_2 32", r"\frac{10}{2}", "5 (apples)"],
          [r"5\sqrt{2}", r"5\pi", "5 pi", "5/2", "5.5", "5ab", "5xyz", "5 + x", "5 and a half", "5 or 6", "5e", "5:2"]),
    (r"5\sqrt{2}", [r"\sqrt{50}", r"5\sqrt2", "5√2", "5*sqrt(2)", r"\frac{10}{\sqrt{2}}", r"5\sqrt{2} \approx 7.07"],
                   ["5", "2", "7.07", "7.0710678118654755", r"5\sqrt{3}"]),
    (r"\frac{1}{2}", ["0.5", ".5", "1/2", r"\dfrac12", r"\tfrac{2}{4}", "½", "2^{-1}", r"50\%", r"\frac{1}{2} or 0.5"],
                     ["1", "2", "0.5000001", r"-\frac{1}{2}", r"\frac{1}{2}, \frac{1}{3}", "1/0"]),
    (r"\frac{1}{3}", [r"0.\overline{3}", r"\frac{1}{3} \approx 0.33"], ["0.333333", "0.33333333333333333333"]),
    (r"\frac{1}{3^{41}}", ["3^{-41}", r"\frac{3}{3^{42}}"], [r"\frac{1}{3^{40}}", "0"]),
    (r"\frac{\pi}{10^{400}}", [r"\pi \cdot 10^{-400}"], [r"\frac{3}{10^{400}}", "0"]),
    ("0.0000001", ["1e-7", "10^{-7}", r"0.1 \times 10^{-6}"], ["0.0000002", "0"]),
    ("0.3", ["0.1 + 0.2", r"\frac{3}{10}"], ["0.30000000000000004"]),
    ("100000000000000000001", ["10^{20}+1"], ["10^{20}", "100000000000000000000.0"]),
    (r"25\%", ["25", "25%", "25 percent", r"25\text{ percent}", "0.25", r"\frac14"], [r"0.25\%", r"26\%", "2500"]),
    (r"45^\circ", ["45°", "45", r"45^{\circ}", "45 degrees", r"\angle ABC = 45^\circ"], ["46°", "135"]),
    (r"10,\!080", ["10080", "10,080", "10{,}080", r"10\,080"], ["10", "80", "10.080"]),
    (r"\$18.90", ["18.9", r"18.90 \text{ dollars}"], ["18", "1890"]),
    ("2500000", ["2.5 million", r"2.5 \times 10^6", "2,500,000"], ["2.5"]),
    (r"1\frac{4}{5}", ["9/5", "1 4/5", "1.8"], ["4/5", "14/5"]),
    ("-3", ["\u22123", "negative 3", "x=-3", "- 3"], ["3"]),
    ("120", ["5!", r"\binom{10}{3}"], ["5"]),
    ("(1,6)", ["(1, 6)", r"\left( 1, 6 \right)", "(x, y) = (1, 6)", "y = 6, x = 1", "1 < x < 6"],
              ["1", "6", "(6,1)", "[1,6]", "(1,6]", "(1,6,2)", "(1,6) or (6,1)", "x = 6, y = 1"]),
    ("(1,100)", ["(1, 100)"], ["1100"]),
    (r"\left( 3, \frac{\pi}{2} \right)", [r"(3, \pi/2)", "(3, π/2)"], ["(3, 1.570796)"]),
    (r"(-\infty, 2) \cup (3, \infty)", [r"(3,+\infty)\cup(-\infty,2)", r"x<2 \text{ or } x>3"],
                                       [r"(-\infty, 2)", r"(-\infty, 2] \cup (3, \infty)"]),
    (r"x \in [-2,7]", ["[-2, 7]", r"-2 \le x \leq 7"], ["(-2, 7)", "-2, 7"]),
    ("1,-2", ["-2, 1", r"\{1, -2\}", "x = 1 or x = -2", r"1 \text{ and } -2"], ["1", "-2", "1, -2, 3", "1, 1", "-1"]),
    (r"1 \pm \sqrt{19}", [r"1-\sqrt{19}, 1+\sqrt{19}"], [r"1+\sqrt{19}"]),
    ("x=1, y=2", ["y=2, x=1", "(1, 2)", "1, 2"], ["x=2, y=1", "2, 1"]),
    ("x=5", ["5", "x = 5"], ["y = 5", "x = 6"]),
    ("y = 2x + 3", ["y=3+2x", "2x + 3", "2x - y + 3 = 0"], ["y = 2x - 3", "3"]),
    ("5x - 7y + 11z + 4 = 0", ["-5x + 7y - 11z = 4"], ["0", "x = 0", "5x - 7y + 11z - 4 = 0", "0 = 0"]),
    (r"a \le 2b", [r"2b \ge a"], [r"a \ge 2b", "a < 2b"]),
    ("x^2+2x+1", ["(x+1)^2", "f(x) = x² + 2x + 1"], ["(x-1)^2", "(y+1)^2"]),
    ("2m", ["m+m", r"2 \cdot m"], ["2"]),
    (r"\frac{R}{r}", ["R/r"], ["1", r"\frac{r}{R}"]),
    ("6 - 5i", ["-5i + 6", r"6 - 5\mathrm{i}", "6 + 5i^3"], ["6 + 5i", "6"]),
    (r"\cot x", [r"\frac{\cos x}{\sin x}"], [r"\tan x"]),
    (r"1+\sqrt{2}", [r"\sqrt{3+2\sqrt{2}}", r"\frac{1}{\sqrt{2}-1}"], ["2.414214"]),
    (r"2\ln 2", [r"\ln 4"], [r"\ln 2"]),
    (r"36\pi", [r"36 \pi \text{ cm}^3", "36π"], ["36", "113.097336"]),
    (r"\infty", ["∞", r"+\infty", "infinity"], [r"-\infty", "1/0"]),
    (r"\begin{pmatrix} -1/3 \\ 2 \end{pmatrix}", [r"\begin{bmatrix} -\frac{1}{3} \\ 2 \end{bmatrix}"],
                                                 [r"\begin{pmatrix} 2 \\ -1/3 \end{pmatrix}"]),
    (r"\begin{pmatrix} 1 & 0 \\ 2 & 1 \end{pmatrix}", [r"\begin{pmatrix}1&0\\2&1.0\end{pmatrix}"],
                                                      [r"\begin{pmatrix}1&2\\0&1\end{pmatrix}"]),
    ("52_8", ["52_{8}", "52"], ["52_9", "53_8"]),
    ("3:4", ["3 : 4", r"\frac{3}{4}"], ["4:3", "3"]),
    (r"4:30 \text{ p.m.}", ["4:30 PM", "4:30"], ["4:30 a.m.", "2:15"]),
    ("C", ["(C)", r"\text{(C)}", r"\textbf{(C) } 42", "C) 42"], ["B", "A or C", "(A), (C)", "(B) 42"]),
    (r"\text{(B)}", ["B"], ["C"]),
    ("42", [r"\textbf{(C)}\ 42"], [r"\textbf{(C)}\ 43"]),
    (r"\text{Evelyn}", ["Evelyn", r"\text{evelyn}"], ["Carla", "Evelyn or Carla", "Lyneve"]),
    (r"\text{no}", ["No"], ["yes", "yes or no"]),
    (r"\text{even}", ["even"], ["odd", "not even"]),
    # Letters and words that belong to the value
    ("ax+by+c", ["c + by + ax", "a x + b y + c"], ["ax+c", "ax + c"]),
    ("ax + by", ["by + ax"], ["ax"]),
    ("v + at", ["at + v"], ["v"]),
    (r"\frac12at^2", [r"\frac{at^2}{2}", r"\frac{1}{2} at^2"], [r"\frac12", r"\frac12 as^2"]),
    ("4rs", ["4sr", "4 rs"], ["4"]),
    ("3st", ["3ts"], ["3"]),
    ("T - 2mg", ["T - 2gm"], ["T - 2"]),
    (r"\frac{mg}{k}", ["mg/k"], [r"\frac{1}{k}"]),
    ("2 h", ["2h", "h + h", "2 hours"], ["2", "2 g", "2 minutes"]),
    ("2h", ["2 h"], ["2"]),
    (r"n \text{ is odd}", ["n is odd"], ["n is even", "n"]),
    (r"\text{June 5}", ["June 5th", "5 June"], ["July 5", "5 July", "5"]),
    ("June", [r"\text{June}"], ["July", "June/July"]),
    (r"20\% \text{ increase}", ["20%", "an increase of 20%"], ["20% decrease"]),
    ("increase", ["Increase"], ["decrease"]),
    ("or", [r"\text{or}"], ["and"]),
    (r"x < 1 \text{ or } x > 2", ["x > 2 or x < 1"], ["x < 1 and x > 2"]),
    ("x = 1 and y = 2", ["y = 2, x = 1"], ["x = 1 or y = 2"]),
    (r"5 \text{ hours}", ["5", "5 h", "5 hrs", "5 hours in all"], ["5 minutes", r"5\text{ s}", "5 apples", "5°"]),
    (r"5\text{ cm}^2", ["5 square centimeters", "5 cm²", "5 square units"], ["5 cm", "5 m^2"]),
    ("5 km/h", ["5 kilometers per hour", "5 kph", "5"], ["5 mph", "5 m/s", "5 hours"]),
    (r"\$5", ["5 dollars"], ["5 cents"]),
    (r"5^\circ C", ["5°", "5 degrees Celsius"], ["5°F"]),
    ("5 feet 3 inches", ["5 ft 3 in"], ["3 feet 5 inches"]),
    ("A and B", ["B, A"], ["A or B"]),
    ("5 km north", ["5 km"], ["5 km south"]),
    ("5000000", [r"5\text{ millions}"], ["5"]),
    ("7", [r"\underline{7}", r"\color{red}{7}", r"\boldsymbol{7}", "7 (3 + 4)", "7 (3 eggs at $2, and 1)"],
          [r"7\text{ millions}", "7 thousands", "7 sixths", r"\frac{14}{2} million", "7 (or 8 eggs)", "7 (3 + 5)"]),
    (r"\tan 20^\circ", [r"\tan(20°)", r"\tan\frac{\pi}{9}", r"\cot 70^{\circ}"], [r"\tan 20"]),
    ("0.5", [r"\cos 60^\circ", r"\sin(10^\circ + 20^\circ)", r"\sin^2 45°"], [r"\cos 60"]),
    # Equations
    ("9", ["f(3) = 9", "a_1 = 9", "f^{-1}(-2) = 9", "|AB| = 9", r"S_{\triangle ABC} = 9", "x = 4 + 5 = 9", "3 x 3 = 9",
           r"\overline{AB} = 9", r"\theta = 9", "A = s^2 = 9", "Total = 9", r"50\% \times 18 = 9", "age = 9"],
          ["x^2=9", "2x=9", "6=9", "x + 1 = 9", "x = 6 = 9", r"\sqrt{x} = 9", r"\sqrt x = 9", "4 + 4 = 9", "-x = 9"]),
    ("(2, 3)", ["x = 2, y = 3"], ["2x = 2, y = 3", "x = 2, y^2 = 3"]),
    ("B", ["B. 42", r"\text{B. } 42", "B. Paris"], ["A. 42"]),
]  # fmt: skip
FORMS = [r"So we get $\boxed{%s}$.", r"\[ \fbox{%s} \]", "Answer: %s", "**Final Answer:** $%s$\n\nI hope that helps."]


@pytest.mark.parametrize(("truth", "right", "wrong"), VALUES, ids=[truth for truth, _, _ in VALUES])
def test_an_answer_is_compared_as_exact_mathematics(truth, right, wrong):
    for form in FORMS:
        assert [answer for answer in [truth, *right] if math(form % answer, truth) != 1] == [], form
        assert [answer for answer in wrong if math(form % answer, truth) != 0] == [], form


# A response, and the one number for which it scores, if any.
RESPONSES = [
    ("At first I get \\boxed{61}, but that drops a term.\nAnswer: 64", 64),
    ("Answer: 61\nNo, that drops a term: \\boxed{64}", 64),
    ("\\boxed{61}. Wait, the answer is actually 64.", 64),
    ("\\boxed{61}\n#### 64", 64),
    ("#### 61\nOn second thought, the correct answer is **64**!", 64),
    ("\\boxed{61}, no: \\boxed{64}", 64),
    ("\\boxed{61}\n\n**Answer**: 64", 64),
    ("\\boxed{61}\n\n### Final Answer\n\n64", 64),
    ("\\boxed{61}\n\n**Final Answer:**\nThe area is:\n$$\n64\n$$", 64),
    ("\\boxed{61}\r\nANSWER: 64\r\n", 64),
    ("\\boxed{61} <answer> 64 </answer>", 64),
    ("\\boxed{61 is unclosed.\nAnswer: 64", 64),
    ("Final Answer: The final answer is $64$. I hope it is correct.", 64),
    ("\\boxed{64}. The answer is correct, as 61 + 3 shows.", 64),
    ("\\boxed{64}\nLet me check the answer: 64 - 3 = 61.", 64),
    ("\\boxed{64}, in a \\boxed{} as asked, after 2 tries", 64),
    ("$\\boxed 64$", 64),
    ("\\boxed{\\text{Answer: } 64}", 64),
    ("\\boxed{\\boxed{64}}", 64),
    ("Answer: 64<|im_end|>", 64),
    ("Answer: She has 64 apples left.", 64),
    ("Answer: The sum of 61 and 3 is 64.", 64),
    ("Answer: 64 (since 61 + 3 = 64)", 64),
    ("Answer: 64, not 61", 64),
    ("Answer: 64. It took 2 tries.", 64),
    ("Answer: 61 apples + 3 apples = 64 apples", 64),
    ("#### 2. Conclude\nShe has 64.", 64),
    ("#### 2) Conclude\nShe has 64.", 64),
    ("#### 2 Conclude\nShe has 64.", 64),
    ("#### **2. Conclude**\nShe has 64.", 64),
    ("#### Step 2\nShe has 64.", 64),
    ("#### 64\n\n#### 2. Check\nIt holds for 61.", 64),
    ("#### 64 apples\nI hope that helps.", 64),
    ("After 2 days, 61 + 3 = 64 are left.", 64),
    ("It is 61. Total: $64", 64),
    ("<think>\\boxed{61}</think>It is 64.", 64),
    ("\\boxed{61}</think>\n\n64", 64),
    ("<think>\\boxed{64}</think>I cannot tell.", None),
    (f"{ANALYSIS}\\boxed{{64}}{FINAL}I cannot tell.", None),
    (f"{ANALYSIS}The answer is 61.{FINAL}64", 64),
    (f"{ANALYSIS}The answer is 64.", None),
    (f"{ANALYSIS}</think>The answer is 64.", None),
    ("<think>maybe \\boxed{64}, but let me check the", None),
    ("<think>a</think>\\boxed{64}<think>or is it", None),
    ("[THINK]#### 64", None),
    ("\\boxed{61}, or rather \\boxed{64", None),
    ("\\boxed{61} or \\boxed{64}", None),
    ("$\\boxed{61}$, $\\boxed{64}$", None),
    ("\\boxed{64} or maybe 61", None),
    ("The answer is 61 or \\boxed{64}.", None),
    ("Answer: 64. Or maybe 61.", None),
    ("Answer: 64, but it could be 61", None),
    ("Answer: 64 (or 61)", None),
    ("The answer is either 61 or 64.", None),
    ("#### 64 61", None),
    ("#### 64/61", None),
    ("It is 61 apples or 64 apples.", None),
    ("It is not 64.", None),
    ("", None),
    ("#### 2x = 64", None),
    ("61 = 64", None),
    ("Half of 128 = 64", 64),
    ("So 61 apples + 3 apples = 64 apples.", 64),
    ("\\boxed{61}. Wait, that's wrong. It should be 64.", 64),
    ("\\boxed{61}. I made a mistake: 61 + 3 = 64.", 64),
    ("\\boxed{61}. Actually, it's 64.", 64),
    ("#### 61\nSorry, 64.", 64),
    ("\\boxed{61}. Hmm, that is not right.", None),
    ("Answer: 61, but that is wrong.", None),
    ("I get 61. No, that's wrong.", None),
    ("\\boxed{61}\n**Final result:** 64", 64),
    ("\\boxed{61}, and the correct value is 64.", 64),
    ("The answer is 61? No. Adding the rest gives 64", 64),
    ("The answer is 61? Let me see. 61 + 3 = 64", 64),
    ("\\boxed{64}. Wait, let me see: 64 - 3 = 61. Yes.", 64),
    ("\\boxed{64}. One might say 61, but that is wrong.", 64),
    ("\\boxed{64}. Tell me if I made a mistake in step 2.", 64),
    ("\\boxed{64}. Is there a way with 2? No.", 64),
    ("\\boxed{64}\nLet's verify our answer: 64/32 = 2", 64),
    ("#### 64\nDouble-checking my final answer: 64 - 61 = 3", 64),
    ("She has 64.\nLet's verify our answer: 64/32 = 2", 64),
    ("\\boxed{61}\nAfter checking, the answer is 64.", 64),
    ("Answer:\n1. Add 61 and 3.\n2. That makes 64.\n3. Done.", 64),
    ("Answer:\n- 64", 64),
    ("Answer:\n- 61\n- 64", None),
    ("\\boxed{61}\nor\n\\boxed{64}", None),
    ("\\[ \\boxed{61} \\]\n\nOr maybe\n\n\\[ \\boxed{64} \\]", None),
    ("#### 2. heading", None),
    ("She has 64.\n#### 2. heading", 64),
    ("#### 64 dollars\nThat is 2 each.", 64),
    ("#### 3 Dollars\nThat is 2 each.", 3),
    ("<reasoning>maybe \\boxed{64}", None),
    ("<reasoning>\\boxed{61}</reasoning>64", 64),
    ("<|begin_of_thought|>maybe \\boxed{64}", None),
    ("<|begin_of_thought|>\\boxed{61}<|end_of_thought|><|begin_of_solution|>64<|end_of_solution|>", 64),
    ("Answer: 64 (32 eggs at $2)", 64),
    ("\\boxed{64}\n\n**Answer:** Kylar pays $64 for 2 glasses.", 64),
    ("#### 64\n\nAnswer: Kylar pays $64 for the 2 glasses.", 64),
    ("### Final Answer:\nAfter 2 weeks, Tom has **$64**.", 64),
    ("\\boxed{61}\nAnswer: After 61 weeks, Tom has **$64**.", 64),
    ("\\boxed{61}\nAnswer: Kylar pays $64 for 2 glasses.", None),
    ("\\boxed{61}\nAnswer: Kylar pays $61 or $64.", None),
    ("\\boxed{61}\nAnswer: The roots are 61 and 64.", None),
    ("Answer: Tom has **64**, or maybe 61.", None),
    ("Answer: Tom has **64** after **2** weeks.", None),
    ("\\boxed{64}\n```python\nanswer = solve(n)\n```", 64),
    ("\\boxed{64}\n\nNote: a common slip gives 61, which is incorrect.", 64),
    ("\\boxed{61}\n\nThat leaves 3, which is incorrect. So it is 64.", 64),
    ("\\boxed{64}\n\nIf you think this is wrong, let me know.", 64),
    ("$\\boxed{64}$ (or $64.0$).", 64),
    ("$\\boxed{64}$ (or $61$).", None),
    ("Answer: 64 (or 64.0)", 64),
]


@pytest.mark.parametrize(("response", "answer"), RESPONSES)
def test_every_scorer_takes_the_same_final_answer(response, answer):
    for truth in (1, 2, 3, 61, 64):
        verdicts = [math(response, truth), gsm8k(response, truth)["flexible"], sums(response, truth)["correct"]]
        assert verdicts == [truth == answer] * 3, truth
        if truth != answer:
            assert gsm8k(response, truth)["strict"] == geo3k(response, truth)["correct"] == 0


def test_several_boxes_give_several_solutions():
    assert math(r"So $x = \boxed{1}$ and $x = \boxed{-2}$.", "-2, 1") == 1


@pytest.mark.parametrize(
    ("response", "truth", "strict", "flexible"),
    [
        ("2 + 2 = 4\n#### 4", "4", 1, 1),
        ("#### $1,200.00.", 1200, 1, 1),
        ("#### 3 no wait #### -4", "-4", 1, 1),
        ("####\n**4** km", "4", 1, 1),
        ("#### \\boxed{4}", "4", 1, 1),
        ("#### 4\nThe answer is: 4", "4", 1, 1),
        ("#### 4, in 2 ways", "4", 1, 1),
        ("#### Final Answer: 4", "4", 1, 1),
        ("#### **The answer is** 4", "4", 1, 1),
        ("#### 4 dollars\nThat is 2 each.", "4", 1, 1),
        ("#### 1/2", "0.5", 1, 1),
        ("The answer is 4.", "4", 0, 1),
        ("#### 3\nThe answer is 4.", "4", 0, 1),
        ("#### 1. Add\nShe has 4.", "4", 0, 1),
        ("It is 12-4", "4", 0, 0),
        ("#### 44", "4", 0, 0),
        ("#### 4.5", "4", 0, 0),
        ("#### 4,50", "4", 0, 0),
        ("#### 4k", "4", 0, 0),
    ],
)
def test_gsm8k_is_strict_about_its_mark(response, truth, strict, flexible):
    assert gsm8k(response, truth) == {"score": strict, "strict": strict, "flexible": flexible}
    assert gsm8k(response, truth, method="flexible")["score"] == flexible


def test_a_ground_truth_may_be_gsm8ks_worked_solution():
    assert [gsm8k(f"#### {answer}", "2 + 2 = <<2+2=4>>4\n#### 4")["score"] for answer in (4, 2)] == [1, 0]


def test_a_box_and_the_choice_that_names_it_are_one_answer():
    assert [math("\\boxed{64}. The answer is (C).", truth) for truth in ("C", "64", "B")] == [1, 1, 0]


def test_a_ground_truth_may_have_a_typeset_minus():
    assert [gsm8k(f"#### {answer}", "\N{MINUS SIGN}7")["score"] for answer in (-7, 7)] == [1, 0]


@pytest.mark.parametrize(
    ("response", "score"), [("7", 1), ("7.", 1), ("<think>8?</think> 7", 1), ("3 + 4 = 7", 0.5), ("3 + 4", 0)]
)
def test_sums_wants_the_number_alone(response, score):
    assert sums(response, "7")["score"] == score


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("2 4 7 9", 1),
        ("Sorted: 2, 4, 7, 9.", 1),
        ("7 2 9 4 -> 2 4 7 9", 1),
        ("2 4 9 7", 0.25),
        ("2 4 7", 0.375),
        ("2 4 7 9 9", 0.4),
        ("2 4 7 9 or 2 4 9 7", 0),
        ("I cannot.", 0),
    ],
)
def test_sorting_gives_half_for_the_digits_in_place(response, score):
    assert sorting(response, "2 4 7 9") == {"score": score, "correct": score == 1}


def score_of(name, response, truth, **more):
    result = BUILT_IN[name](solution_str=response, ground_truth=truth, **more)
    return result["score"] if isinstance(result, dict) else result


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_response_that_is_cut_or_still_reasoning_scores_nothing(name):
    response = "#### \\boxed{18}"
    assert score_of(name, response, "18") > 0
    assert score_of(name, f"hm</think>{response}", "18", reasoning_open=True) > 0
    assert score_of(name, response, "18", reasoning_open=True) == 0
    assert score_of(name, f"<think>hm</think>{response}", "18", truncated=True) == 0


EARLIER = [
    *(r"\boxed{%d}", r"\fbox{%d}", r"\boxed{%d", "Answer: %d", "**Answer:** %d or", "the answer is %d", "#### %d"),
    *("#### %d. Next", "<answer>%d", "<think>%d</think>", "$%d", r"\[ %d", "} %d {", "%d,", "not %d:", "x = %d."),
]
FINAL = [r"So \boxed{%s}.", "Answer: %s", "**Answer:** $%s$", "#### %s", "The final answer is %s.", r"Thus \fbox{%s}"]


def test_no_text_before_the_final_answer_changes_a_score():
    draw = random.Random(0)
    for _ in range(1000):
        truth = draw.randrange(1, 999)
        given = draw.choice([truth, truth + 1])
        form = draw.choice(FINAL)
        pieces = [draw.choice(EARLIER) % draw.choice([truth, truth + 1, 7]) for _ in range(draw.randrange(1, 12))]
        before = "".join(piece + draw.choice([" ", "\n", "\n\n"]) for piece in pieces)
        response = before + form % given
        assert math(response, truth) == gsm8k(response, truth)["flexible"] == (given == truth), response
        assert sums(response, truth)["correct"] == sorting(response, truth)["correct"] == (given == truth), response
        assert sorting(response, truth) == sorting(form % given, truth), response
        if "####" in form:
            assert gsm8k(response, truth)["strict"] == (given == truth), response
        if "box" in form:
            assert geo3k(response, truth)["correct"] == (given == truth), response


def test_numbers_are_equal_only_where_pythons_fractions_are():
    draw = random.Random(0)
    for _ in range(40):
        base = draw.randrange(2, 10)
        power = draw.randrange(1, 300)
        other = power + draw.choice([0, 1])
        top = draw.choice([1, base])
        expected = Fraction(1, base**power) == Fraction(top, base**other)
        assert math(rf"\boxed{{\frac{{{top}}}{{{base}^{{{other}}}}}}}", f"{base}^{{-{power}}}") == expected
