//! Redis's glob rules, on bytes, without recursion. A match takes at most pattern × name steps.

/// Whether `name` matches `pattern`, as for [`Topic::Pattern`](crate::Topic::Pattern).
pub fn matches(pattern: &[u8], name: &[u8]) -> bool {
    if name.is_empty() {
        // As in Redis, even `*` does not match the empty name.
        return pattern.is_empty();
    }
    let (mut pattern, mut name) = (pattern, name);
    // Where to try again if the latest star must take one more byte. Earlier stars never need to.
    let mut retry = None;
    while let Some((&byte, rest)) = name.split_first() {
        if let [b'*', after @ ..] = pattern {
            if after.is_empty() {
                return true;
            }
            (pattern, retry) = (after, Some((after, rest)));
        } else if let Some(after) = match_one(pattern, byte) {
            (pattern, name) = (after, rest);
        } else if let Some((after_star, from)) = retry {
            (pattern, name) = (after_star, from);
            retry = Some((after_star, from.get(1..).unwrap_or_default()));
        } else {
            return false;
        }
    }
    pattern.iter().all(|&byte| byte == b'*')
}

/// The rest of `pattern`, if its first element matches `byte`.
fn match_one(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    match pattern {
        [] => None,
        [b'?', rest @ ..] => Some(rest),
        [b'[', b'^', class @ ..] => match_class(class, byte, false),
        [b'[', class @ ..] => match_class(class, byte, true),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte).then_some(rest),
    }
}

fn match_class(mut class: &[u8], byte: u8, wanted: bool) -> Option<&[u8]> {
    let mut found = false;
    loop {
        let (hit, rest) = match class {
            [b'\\', literal, rest @ ..] => (*literal == byte, rest),
            [] => return (found == wanted).then_some(class),
            [b']', rest @ ..] => return (found == wanted).then_some(rest),
            // Redis compares C `char`s, which are signed where it is mostly run.
            [from, b'-', to, rest @ ..] => {
                let (from, to) = (*from as i8, *to as i8);
                ((from.min(to)..=from.max(to)).contains(&(byte as i8)), rest)
            }
            [literal, rest @ ..] => (*literal == byte, rest),
        };
        found |= hit;
        class = rest;
    }
}

fn is_special(byte: &u8) -> bool {
    b"*?[\\".contains(byte)
}

/// Bytes that every matching name starts with.
pub(crate) fn literal_prefix(pattern: &[u8]) -> &[u8] {
    pattern.split(is_special).next().unwrap_or_default()
}

/// Bytes that every matching name ends with.
pub(crate) fn literal_suffix(pattern: &[u8]) -> &[u8] {
    // What follows a `[` may be inside a class.
    if pattern.contains(&b'[') { &[] } else { pattern.rsplit(is_special).next().unwrap_or_default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_redis() {
        for (pattern, name, expected) in [
            ("*", "", false),
            ("", "", true),
            ("", "a", false),
            ("a*", "a", true),
            ("*a*b", "xaxbxb", true),
            ("*a*b", "xaxbx", false),
            ("h?llo", "hello", true),
            ("h?llo", "hllo", false),
            ("h[ae]llo", "hallo", true),
            ("h[^e]llo", "hello", false),
            ("[z-a]", "m", true),
            ("[]", "]", false),
            ("[\\]]", "]", true),
            ("[ab", "b", true),
            ("\\*", "*", true),
            ("\\*", "a", false),
            ("a\\", "a\\", true),
        ] {
            assert_eq!(matches(pattern.as_bytes(), name.as_bytes()), expected, "{pattern} on {name}");
        }
    }

    #[test]
    fn many_stars_do_not_take_exponential_time() {
        assert!(!matches(("a*".repeat(500) + "b").as_bytes(), &[b'a'; 4096]));
    }

    #[test]
    fn every_match_has_the_literal_ends() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = |alphabet: &[u8]| -> Vec<u8> {
            (0..random.usize(..6)).map(|_| alphabet[random.usize(..alphabet.len())]).collect()
        };
        let mut matched = 0;
        for _ in 0..200_000 {
            let (pattern, name) = (text(b"ab**?[]^-\\"), text(b"aabb*]\\"));
            if matches(&pattern, &name) {
                assert!(name.starts_with(literal_prefix(&pattern)) && name.ends_with(literal_suffix(&pattern)));
                matched += 1;
            }
        }
        assert!(matched > 1000);
    }
}
