//! llama.cpp's notation for grammars, which vLLM takes too, respelt as Lark. Lark's parser finds the mistakes.

pub fn to_lark(gbnf: &str) -> String {
    let mut lark = String::new();
    let mut rest = gbnf;
    while let Some(first) = rest.chars().next() {
        let (token, after) = rest.split_at(token_len(rest, first));
        match first {
            '#' => {}
            '[' => lark += &format!("/{}/", token.replace('/', "\\/")),
            '.' => lark += "/(?s:.)/",
            ':' => lark += ":",
            // A rule goes on until the next begins, over any number of lines.
            _ if first.is_whitespace() => lark.push(' '),
            _ if first.is_ascii_alphabetic() || first == '_' => {
                lark += if after.trim_start().starts_with("::=") { "\n" } else { "" };
                lark += &rule_name(token);
            }
            _ => lark += token,
        }
        rest = after;
    }
    lark
}

fn token_len(text: &str, first: char) -> usize {
    let closed_by = |closer: char| {
        let mut is_escaped = false;
        let closes = |&(_, each): &(usize, char)| {
            let was_escaped = is_escaped;
            is_escaped = each == '\\' && !was_escaped;
            each == closer && !was_escaped
        };
        text.char_indices().skip(1).find(closes).map(|(at, _)| at + 1)
    };
    let len = match first {
        '"' => closed_by('"'),
        '[' => closed_by(']'),
        '#' => text.find('\n'),
        ':' if text.starts_with("::=") => Some(3),
        _ if first.is_ascii_alphabetic() || first == '_' => {
            text.find(|each: char| !each.is_ascii_alphanumeric() && !"_-".contains(each))
        }
        _ => Some(first.len_utf8()),
    };
    len.unwrap_or(text.len())
}

/// Lark's rules are in lower case, so other characters are spelt out.
fn rule_name(name: &str) -> String {
    let spelt = name.chars().map(|each| match each {
        'a'..='z' | '0'..='9' => each.to_string(),
        _ => format!("_{:x}", u32::from(each)),
    });
    if name == "root" { "start".into() } else { format!("r_{}", spelt.collect::<String>()) }
}
