//! llama.cpp's notation for grammars, which vLLM takes too, respelt as Lark. Lark's parser finds the mistakes.

/// Whether the first rule is defined with `::=`. Lark may have those characters in a literal, a regex or a comment.
pub fn is_gbnf(text: &str) -> bool {
    let code = text.lines().flat_map(|line| line.split('#').next()?.split("//").next());
    let code: String = code.collect();
    code.find(':').is_some_and(|colon| code[colon..].starts_with("::=") && !code[..colon].contains(['"', '/']))
}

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

/// The length of the literal, class or regex that `text` starts with, up to its first `closer` that is not escaped.
pub fn quoted_len(text: &str, closer: char) -> Option<usize> {
    let mut is_escaped = false;
    let closes = |&(_, each): &(usize, char)| {
        let was_escaped = is_escaped;
        is_escaped = each == '\\' && !was_escaped;
        each == closer && !was_escaped
    };
    text.char_indices().skip(1).find(closes).map(|(at, _)| at + 1)
}

fn token_len(text: &str, first: char) -> usize {
    let len = match first {
        '"' => quoted_len(text, '"'),
        '[' => quoted_len(text, ']'),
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
