//! Text cleaning as Wan does it: the repairs of the `ftfy` library, HTML entities, and whitespace.

use unicode_normalization::UnicodeNormalization;

/// Each round takes off one level of escaping, which is bounded only by the text's length.
const MOST_ROUNDS: usize = 64;

/// Normalises a prompt as Wan does before tokenizing it.
pub fn clean(text: &str) -> String {
    let (mut repaired, mut maybe_html) = (String::new(), false);
    for line in text.split_inclusive('\n') {
        maybe_html |= line.contains('<');
        let mut line = line.to_owned();
        for _ in 0..MOST_ROUNDS {
            let next = repair(&if maybe_html { line.clone() } else { decode_whole_entities(&line) });
            if std::mem::replace(&mut line, next) == line {
                break;
            }
        }
        repaired += &line;
    }
    htmlize::unescape(htmlize::unescape(repaired)).split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Decodes only the entities that end in a semicolon.
fn decode_whole_entities(text: &str) -> String {
    let mut pieces = text.split('&');
    let mut decoded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let name = piece.split_once(';').map(|(name, _)| name).filter(|name| name.len() <= 25);
        let entity = name.map(|name| format!("&{name};")).unwrap_or_default();
        match htmlize::unescape(&entity) {
            // A longer result means that only the start of the name was an entity.
            character
                if character != entity
                    && character.chars().count() <= 2
                    && (character == ";" || !character.ends_with(';')) =>
            {
                decoded.extend([&character, &piece[entity.len() - 1..]]);
            }
            _ => decoded.extend(["&", piece]),
        }
    }
    decoded
}

fn repair(text: &str) -> String {
    let mut plain = String::new();
    for character in text.chars() {
        match character {
            '\u{fb05}' => plain.push_str("ſt"),
            '\u{132}'..='\u{133}'
            | '\u{149}'
            | '\u{1c4}'..='\u{1cc}'
            | '\u{1f1}'..='\u{1f3}'
            | '\u{fb00}'..='\u{fb06}' => {
                plain.extend(character.nfkc());
            }
            '\u{3000}' | '\u{ff01}'..='\u{ffef}' => plain.extend(character.nfkc()),
            '\u{2bc}' | '\u{2018}'..='\u{201b}' => plain.push('\''),
            '\u{201c}'..='\u{201f}' => plain.push('"'),
            other => plain.push(other),
        }
    }
    let invisible = |character: &char| matches!(character, '\0'..='\u{8}' | '\u{b}' | '\u{e}'..='\u{1f}' | '\u{7f}' | '\u{206a}'..='\u{206f}' | '\u{feff}' | '\u{fff9}'..='\u{fffc}');
    without_terminal_escapes(&plain).chars().filter(|character| !invisible(character)).nfc().collect()
}

fn without_terminal_escapes(text: &str) -> String {
    let mut pieces = text.split("\u{1b}[");
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |kept, piece| {
        let after_numbers = piece.trim_start_matches(|character: char| character.is_ascii_digit() || character == ';');
        match after_numbers.strip_prefix(|character: char| character.is_ascii_alphabetic()) {
            Some(rest) => kept + rest,
            None => kept + "[" + piece,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::clean;

    #[test]
    fn cleans_as_the_publisher_does() {
        for (raw, cleaned) in [
            ("  a\t\n b\u{3000}c\u{a0}", "a b c"),
            ("“ﬁrst” kite’s ｒｅｄ，ŉ", "\"first\" kite's red,'n"),
            ("a &amp;amp;amp;amp; b &#65292; &#x41;", "a & b , A"),
            ("<b> &amp;amp;amp;", "<b> &amp;"),
            ("R&D; a &b &", "R&D; a &b &"),
            ("\u{1b}[31;1mred\u{1b}[0m\u{feff}\u{7} \u{1b}[5", "red [5"),
            ("cafe\u{301} 🦊", "café 🦊"),
        ] {
            assert_eq!(clean(raw), cleaned);
        }
    }
}
