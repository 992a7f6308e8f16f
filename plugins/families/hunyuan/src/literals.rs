//! The strings that a Python file assigns, found without running it. Whatever would need running is passed over.

use rillet_sdk::{Result, bail};
use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

#[derive(PartialEq)]
enum Token {
    Name(String),
    Text(String),
    /// A line's end is one only outside brackets.
    Mark(char),
}

/// By the name of a variable, or by the key of a dictionary's entry.
pub type Literals = BTreeMap<String, String>;

/// Reads the escape that follows a backslash.
fn unescape(rest: &mut Peekable<Chars>, text: &mut String) -> Option<()> {
    let escape = rest.next()?;
    let mut code = |digits| char::from_u32(u32::from_str_radix(&rest.take(digits).collect::<String>(), 16).ok()?);
    match escape {
        '\n' => {}
        'n' => text.push('\n'),
        't' => text.push('\t'),
        'r' => text.push('\r'),
        'a' => text.push('\x07'),
        'b' => text.push('\x08'),
        'f' => text.push('\x0c'),
        'v' => text.push('\x0b'),
        'x' => text.push(code(2)?),
        'u' => text.push(code(4)?),
        'U' => text.push(code(8)?),
        '\\' | '\'' | '"' => text.push(escape),
        '0'..='7' => {
            let more = std::iter::from_fn(|| rest.next_if(|digit| digit.is_digit(8))).take(2);
            text.push(char::from_u32(
                u32::from_str_radix(&[escape].into_iter().chain(more).collect::<String>(), 8).ok()?,
            )?);
        }
        // A named escape would need Unicode's table of names.
        'N' => return None,
        _ => text.extend(['\\', escape]),
    }
    Some(())
}

/// The rest of a string whose first quote has been read.
fn string(rest: &mut Peekable<Chars>, quote: char, raw: bool) -> Option<String> {
    let two_follow = |rest: &mut Peekable<Chars>| rest.clone().take(2).eq([quote; 2]) && rest.nth(1).is_some();
    let (long, mut text) = (two_follow(rest), String::new());
    loop {
        match rest.next()? {
            '\\' if raw => text.extend(['\\', rest.next()?]),
            '\\' => unescape(rest, &mut text)?,
            '\n' if !long => return None,
            next if next == quote && (!long || two_follow(rest)) => return Some(text),
            next => text.push(next),
        }
    }
}

fn tokens(source: &str) -> Result<Vec<Token>> {
    let (mut rest, mut tokens, mut depth) = (source.chars().peekable(), vec![Token::Mark('\n')], 0usize);
    while rest.peek().is_some() {
        let word: String = std::iter::from_fn(|| rest.next_if(|next| next.is_alphanumeric() || *next == '_')).collect();
        let prefix = word.to_lowercase();
        if let Some(quote) =
            rest.next_if(|next| matches!(next, '"' | '\'') && prefix.chars().all(|letter| "rubf".contains(letter)))
        {
            let start = rest.clone();
            let Some(text) = string(&mut rest, quote, prefix.contains('r')) else {
                let line = 1 + source.matches('\n').count() - start.filter(|next| *next == '\n').count();
                bail!(BadFile, "the string on line {line} has no end, or an escape that cannot be read");
            };
            let computed = prefix.contains('b') || (prefix.contains('f') && text.contains(['{', '}']));
            tokens.push(if computed { Token::Mark('?') } else { Token::Text(text) });
        } else if !word.is_empty() {
            tokens.push(Token::Name(word));
        } else {
            match rest.next().unwrap_or(' ') {
                '#' => while rest.next_if(|next| *next != '\n').is_some() {},
                '\\' => drop(rest.next()),
                space if space.is_whitespace() && (space != '\n' || depth > 0) => {}
                mark => {
                    depth = (depth + usize::from("([{".contains(mark))).saturating_sub(")]}".contains(mark).into());
                    tokens.push(Token::Mark(mark));
                }
            }
        }
    }
    Ok(tokens)
}

/// Strings and known names, joined, bracketed or stripped, up to the end of a statement or an entry.
fn value(mut tokens: &[Token], known: &Literals, most_bytes: usize) -> Option<String> {
    use Token::{Mark, Name, Text};
    let (mut text, mut depth) = (None::<String>, 0);
    while text.as_ref().is_none_or(|text| text.len() <= most_bytes) {
        match tokens {
            [] | [Mark('\n' | ',' | '}' | ';'), ..] if depth == 0 => return text,
            [Text(part), ..] => text.get_or_insert_default().push_str(part),
            [Name(name), ..] => text.get_or_insert_default().push_str(known.get(name)?),
            [Mark('(' | '['), ..] => depth += 1,
            [Mark(')' | ']'), ..] if depth > 0 => depth -= 1,
            [Mark('+'), ..] | [Mark(','), Mark(')' | ']'), ..] => {}
            [Mark('.'), Name(method), Mark('('), Mark(')'), end @ ..]
                if method == "strip" && !matches!(end, [Mark('+'), ..]) =>
            {
                (text, tokens) = (text.map(|text| text.trim().to_owned()), &tokens[3..]);
            }
            _ => return None,
        }
        tokens = &tokens[1..];
    }
    None
}

pub fn read(source: &str) -> Result<Literals> {
    use Token::{Mark, Name, Text};
    let (tokens, mut known) = (tokens(source)?, Literals::new());
    for start in 0..tokens.len() {
        let (name, rest) = match &tokens[start..] {
            [Mark('\n'), Name(name), Mark('='), rest @ ..]
            | [Mark('\n'), Name(name), Mark(':'), Name(_), Mark('='), rest @ ..]
            | [Mark('{' | ','), Text(name), Mark(':'), rest @ ..] => (name, rest),
            _ => continue,
        };
        // Names that double one another must not fill the memory.
        if let Some(text) = value(rest, &known, source.len()) {
            known.insert(name.clone(), text);
        }
    }
    Ok(known)
}

#[cfg(test)]
mod tests {
    use super::read;

    #[test]
    fn finds_what_python_would_assign() {
        let source = r#"
import os  # a = "no"
long = """
It's "quoted" # and kept
one \
line\t\u96ea\x41\101\d"""
joined: str = ('a' "b"  # between
    r'\n') + f"c"
stripped = ''' x '''.strip()
empty = ""
TABLE = {"first": [joined], 'second': stripped,
    "third": ["z",]}
called = os.system("rm")
formatted = f"{long}"
changed = "a".upper()
"#;
        let expected = [
            ("empty", ""),
            ("first", "ab\\nc"),
            ("joined", "ab\\nc"),
            ("long", "\nIt's \"quoted\" # and kept\none line\t雪AA\\d"),
            ("second", "x"),
            ("stripped", "x"),
            ("third", "z"),
        ];
        assert_eq!(
            read(source).unwrap().iter().map(|(name, text)| (name.as_str(), text.as_str())).collect::<Vec<_>>(),
            expected
        );
    }

    #[test]
    fn names_the_line_of_a_broken_string() {
        assert!(read("a = 'x'\n\nb = \"\"\"y\nz").unwrap_err().message.contains("line 3"));
    }

    #[test]
    fn doubling_is_bounded() {
        assert!(read(&format!("a = 'x'\n{}", "a = a + a\n".repeat(100))).unwrap()["a"].len() <= 1024);
    }
}
