//! Reads a POSIX shell's script far enough to know how each placeholder in it is quoted, and what it is passed to.
//!
//! It knows the syntax that dash and bash share. Where they differ, or a construct is too odd to follow, it gives up
//! on the whole script, since a misread quote would change the meaning of everything after it.

use std::ops::Range;

use super::commands::{self, Word};
use super::placeholder::Candidate;
use super::programs::Role;
use super::row::Columns;
use super::site::{Quoting, Site};

/// Deeper nesting is not followed, so that no script can overflow the stack.
const MAX_DEPTH: usize = 100;

const IN_ODD_SCRIPT: &str = "is in a script whose quoting pgwake cannot follow; write sh -c '... \"$1\" ...' sh {}";
const IN_ODD_PLACE: &str = "is in a place where the shell would not take it as a value; \
    start the script with input={}; and use \"$input\" there";
const IN_QUOTED_DOCUMENT: &str = "is in a here-document that the shell does not expand; write <<END without quotes";
const IN_ARITHMETIC: &str = "would become code in the shell's arithmetic; write expr {} + 1, or [ {} -gt 5 ]";
const IN_RANGE: &str = "is in a range, which the shell expands before any value; write $(seq 1 {})";
const BESIDE_READER: &str = "is in a script that feeds code to a shell or an interpreter; \
    write sh -c '... \"$1\" ...' sh {}, and keep \"$1\" out of that code";

/// A here-document whose text starts on the next line.
struct Document {
    terminator: Vec<u8>,
    is_expanded: bool,
    strips_tabs: bool,
}

/// The scanner has met something that it cannot follow.
struct Lost;

type Scanned<T = ()> = Result<T, Lost>;

struct Scanner<'a> {
    /// The script up to the end of the innermost here-document or pair of backquotes.
    text: &'a [u8],
    at: usize,
    depth: usize,
    columns: Columns,
    sites: Vec<Site>,
    feeds_code: bool,
}

/// Returns the script's candidates, in order.
pub fn scan(script: &[u8], columns: Columns) -> Vec<Site> {
    let mut scanner = Scanner { text: script, at: 0, depth: 0, columns, sites: Vec::new(), feeds_code: false };
    if scanner.commands(false).is_err() {
        let site =
            |candidate| Site { candidate, quoting: Quoting::Unusable, role: Role::Code(IN_ODD_SCRIPT), argument: None };
        return Candidate::all(script, columns).map(site).collect();
    }
    if scanner.feeds_code {
        scanner.sites.iter_mut().for_each(|site| site.role.restrict(Role::Code(BESIDE_READER)));
    }
    scanner.sites
}

impl<'a> Scanner<'a> {
    fn rest(&self) -> &'a [u8] {
        self.text.get(self.at..).unwrap_or_default()
    }

    fn take(&mut self, prefix: &[u8]) -> bool {
        let is_there = self.rest().starts_with(prefix);
        self.at += if is_there { prefix.len() } else { 0 };
        is_there
    }

    /// Notes and passes a candidate, if one starts here.
    fn candidate(&mut self, quoting: Quoting) -> bool {
        let is_there = self.rest().starts_with(b"{");
        let Some(candidate) = is_there.then(|| Candidate::at(self.text, self.at, self.columns)).flatten() else {
            return false;
        };
        self.at = candidate.range.end;
        self.sites.push(Site { candidate, quoting, role: Role::Value, argument: None });
        true
    }

    /// Calls `read`, and refuses inputs in whatever it passes.
    fn unusable(&mut self, advice: &'static str, read: impl FnOnce(&mut Self) -> Scanned) -> Scanned {
        let first = self.sites.len();
        self.nested(read)?;
        self.mark_unusable(first..self.sites.len(), advice);
        Ok(())
    }

    fn mark_unusable(&mut self, sites: Range<usize>, advice: &'static str) {
        for site in &mut self.sites[sites] {
            (site.quoting, site.argument) = (Quoting::Unusable, None);
            site.role.restrict(Role::Code(advice));
        }
    }

    fn nested(&mut self, read: impl FnOnce(&mut Self) -> Scanned) -> Scanned {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Lost);
        }
        read(self)?;
        self.depth -= 1;
        Ok(())
    }

    /// Calls `read` on the text up to `end`, and goes on from there.
    fn within(&mut self, end: usize, read: impl FnOnce(&mut Self) -> Scanned) -> Scanned {
        let whole = self.text;
        self.text = &whole[..end];
        self.nested(read)?;
        (self.text, self.at) = (whole, end);
        Ok(())
    }

    /// Passes text in which nothing but a placeholder is special.
    fn literal(&mut self, end: usize, quoting: Quoting) -> Scanned {
        self.within(end, |this| {
            while !this.rest().is_empty() {
                this.at += usize::from(!this.candidate(quoting));
            }
            Ok(())
        })
    }

    fn position(&self, byte: u8) -> Scanned<usize> {
        self.rest().iter().position(|&it| it == byte).map(|offset| self.at + offset).ok_or(Lost)
    }

    /// Reads commands up to the end of the text or, in a substitution, to its closing parenthesis.
    fn commands(&mut self, is_substitution: bool) -> Scanned {
        let (mut words, mut documents, mut parentheses) = (Vec::<Word>::new(), Vec::new(), 0_usize);
        loop {
            let is_in_test = commands::is_open_test(&words);
            match self.rest() {
                [] if is_substitution => return Err(Lost),
                [] => return self.end_command(&mut words, false),
                [b' ' | b'\t', ..] => self.at += 1,
                [b'\\', b'\n', ..] => self.at += 2,
                [b'#', ..] => self.at = self.position(b'\n').unwrap_or(self.text.len()),
                [b'<' | b'>', b'(', ..] => words.push(self.word()?),
                [b'<', b'<', ..] | [b'\n', ..] if is_in_test && !documents.is_empty() => return Err(Lost),
                [b'\n' | b'&' | b'|' | b'(' | b')' | b'<' | b'>', ..] if is_in_test => self.at += 1,
                [b'<' | b'>', ..] => documents.extend(self.redirection()?),
                [b'(', b'(', ..] => {
                    self.at += 2;
                    self.unusable(IN_ARITHMETIC, Self::arithmetic)?;
                }
                [separator @ (b'\n' | b';' | b'&' | b'|' | b'(' | b')'), ..] => {
                    self.at += 1;
                    self.end_command(&mut words, is_substitution)?;
                    match separator {
                        b'\n' => documents.drain(..).try_for_each(|document| self.document(&document))?,
                        b'(' => parentheses += 1,
                        b')' if is_substitution && parentheses == 0 => {
                            return documents.is_empty().then_some(()).ok_or(Lost);
                        }
                        b')' => parentheses = parentheses.saturating_sub(1),
                        _ => {}
                    }
                }
                _ => {
                    let word = self.word()?;
                    let is_descriptor =
                        word.text.iter().all(u8::is_ascii_digit) && matches!(self.rest(), [b'<' | b'>', ..]);
                    words.extend((!is_descriptor || !word.sites.is_empty()).then_some(word));
                }
            }
        }
    }

    fn end_command(&mut self, words: &mut Vec<Word>, is_in_substitution: bool) -> Scanned {
        let words = std::mem::take(words);
        let command = commands::from_name(&words);
        // The patterns of `case` end in parentheses that would be taken for the end of the substitution.
        let is_case = is_in_substitution && command.first().is_some_and(|name| name.text == b"case");
        if is_case || commands::changes_syntax(command) {
            return Err(Lost);
        }
        self.feeds_code |= commands::judge(&words, &mut self.sites);
        Ok(())
    }

    fn redirection(&mut self) -> Scanned<Option<Document>> {
        let operators: [&[u8]; 10] = [b"<<<", b"<<-", b"<<", b">>", b"<&", b">&", b"<>", b">|", b"<", b">"];
        let operator = operators.into_iter().find(|operator| self.take(operator)).ok_or(Lost)?;
        if self.rest().starts_with(b"\\\n") {
            return Err(Lost);
        }
        while self.take(b" ") || self.take(b"\t") || self.take(b"\\\n") {}
        let word = self.word()?;
        let source = &self.text[word.range.clone()];
        match operator {
            b"<<" | b"<<-" if !word.sites.is_empty() || source.iter().any(|byte| b"$`\n".contains(byte)) => Err(Lost),
            b"<<" | b"<<-" => Ok(Some(Document {
                is_expanded: source == word.text,
                terminator: word.text,
                strips_tabs: operator == b"<<-",
            })),
            // Bash expands the word after `>&` twice.
            b">&" | b"<&" => {
                self.mark_unusable(word.sites, IN_ODD_PLACE);
                Ok(None)
            }
            _ => Ok(None),
        }
    }

    fn document(&mut self, document: &Document) -> Scanned {
        let mut end = self.at;
        let terminator = self.rest().split_inclusive(|&byte| byte == b'\n').find(|line| {
            let tabs = line.iter().take_while(|&&byte| document.strips_tabs && byte == b'\t').count();
            let is_last = line.strip_suffix(b"\n").unwrap_or(line)[tabs..] == document.terminator;
            end += if is_last { 0 } else { line.len() };
            is_last
        });
        let length = terminator.ok_or(Lost)?.len();
        if !document.is_expanded {
            self.unusable(IN_QUOTED_DOCUMENT, |this| this.literal(end, Quoting::Unusable))?;
        } else if self.text[self.at..end].windows(2).any(|pair| pair == b"\\\n") {
            // Shells differ in whether a line that is continued can end the document.
            return Err(Lost);
        } else {
            self.within(end, |this| this.double_quoted(None).map(drop))?;
        }
        self.at += length;
        Ok(())
    }

    fn word(&mut self) -> Scanned<Word> {
        let (start, first, mut text) = (self.at, self.sites.len(), Vec::new());
        loop {
            let before = self.at;
            match self.rest() {
                [b'<' | b'>', b'(', ..] => {
                    self.at += 2;
                    self.nested(|this| this.commands(true))?;
                }
                [] | [b' ' | b'\t' | b'\n' | b';' | b'&' | b'|' | b'(' | b')' | b'<' | b'>', ..] => break,
                [b'\\', rest @ ..] => {
                    text.extend(rest.first().filter(|&&byte| byte != b'\n'));
                    self.at = self.text.len().min(self.at + 2);
                    continue;
                }
                [b'\'', ..] => {
                    text.extend(self.single_quoted()?);
                    continue;
                }
                [b'"', ..] => {
                    self.at += 1;
                    text.extend(self.double_quoted(Some(b'"'))?);
                    continue;
                }
                [b'$', b'\'', ..] => self.unusable(IN_ODD_PLACE, Self::dollar_quoted)?,
                [b'$', b'"', ..] => {
                    self.at += 2;
                    self.unusable(IN_ODD_PLACE, |this| this.double_quoted(Some(b'"')).map(drop))?;
                }
                [b'$' | b'`', ..] => self.expansion()?,
                _ if self.candidate(Quoting::None) => {
                    if text.contains(&b'{') && (text.ends_with(b"..") || self.rest().starts_with(b"..")) {
                        self.mark_unusable(self.sites.len() - 1..self.sites.len(), IN_RANGE);
                    }
                }
                _ => self.at += 1,
            }
            text.extend(&self.text[before..self.at]);
        }
        let (range, sites) = (start..self.at, first..self.sites.len());
        let is_placeholder = match &self.sites[sites.clone()] {
            [only] => only.quoting != Quoting::Unusable && text == self.text[only.candidate.range.clone()],
            _ => false,
        };
        Ok(Word { text, range, sites, is_placeholder })
    }

    fn single_quoted(&mut self) -> Scanned<&'a [u8]> {
        self.at += 1;
        let (start, end) = (self.at, self.position(b'\'')?);
        self.literal(end, Quoting::Single)?;
        self.at += 1;
        Ok(&self.text[start..end])
    }

    /// Reads `$'...'`. An escaped quote ends it in dash, and does not in bash.
    fn dollar_quoted(&mut self) -> Scanned {
        self.at += 1;
        if self.single_quoted()?.ends_with(b"\\") { Err(Lost) } else { Ok(()) }
    }

    /// Reads past the closing quote or, in a here-document, to the end of the text. Returns what the quotes hold.
    fn double_quoted(&mut self, closer: Option<u8>) -> Scanned<&'a [u8]> {
        let start = self.at;
        loop {
            match self.rest() {
                rest if rest.first() == closer.as_ref() => break,
                [] => return Err(Lost),
                // This backslash is plain text, but it would escape the `$` of a reference.
                [b'\\', b'{', ..] => {
                    self.at += 1;
                    self.unusable(IN_ODD_PLACE, |this| Ok(_ = this.candidate(Quoting::Double)))?;
                }
                [b'\\', _, ..] => self.at += 2,
                [b'$' | b'`', ..] => self.expansion()?,
                _ => self.at += usize::from(!self.candidate(Quoting::Double)),
            }
        }
        let inside = &self.text[start..self.at];
        self.at += usize::from(closer.is_some());
        Ok(inside)
    }

    /// Reads what starts with `$` or a backquote.
    fn expansion(&mut self) -> Scanned {
        if self.take(b"`") {
            let end = self.position(b'`')?;
            // Between backquotes, a backslash is read twice.
            if self.text[self.at..end].contains(&b'\\') {
                return Err(Lost);
            }
            self.within(end, |this| this.commands(false))?;
            self.at += 1;
            Ok(())
        } else if self.take(b"$((") {
            self.unusable(IN_ARITHMETIC, Self::arithmetic)
        } else if self.take(b"$(") {
            self.nested(|this| this.commands(true))
        } else if self.rest().starts_with(b"$[") || self.rest().starts_with(b"$\\\n") || self.rest().starts_with(b"${}")
        {
            Err(Lost)
        } else if self.take(b"${") {
            self.unusable(IN_ODD_PLACE, |this| this.bracketed(None, b'}'))
        } else {
            self.at += if self.rest().starts_with(b"$$") { 2 } else { 1 };
            Ok(())
        }
    }

    fn arithmetic(&mut self) -> Scanned {
        self.bracketed(Some(b'('), b')')?;
        // Without the second parenthesis, these were two subshells.
        if self.take(b")") { Ok(()) } else { Err(Lost) }
    }

    /// Reads past the `closer` of a parameter's expansion or of arithmetic.
    fn bracketed(&mut self, opener: Option<u8>, closer: u8) -> Scanned {
        while !self.take(&[closer]) {
            match self.rest() {
                // Whether a single quote quotes anything here depends on the shell and on the operator.
                [] | [b'\'', ..] => return Err(Lost),
                [b'\\', _, ..] => self.at += 2,
                [b'"', ..] => {
                    self.at += 1;
                    self.double_quoted(Some(b'"'))?;
                }
                [b'$' | b'`', ..] => self.expansion()?,
                [byte, ..] if Some(*byte) == opener => {
                    self.at += 1;
                    self.nested(|this| this.bracketed(opener, closer))?;
                }
                _ => self.at += usize::from(!self.candidate(Quoting::Unusable)),
            }
        }
        Ok(())
    }
}
