# WikiText-2 (Merity et al. 2016). Blank lines count, as in the published 245,569 test tokens.
defaults: [hub, _self_]

name: Salesforce/wikitext
subset: wikitext-2-v1
unit: line
keep_blank_lines: true
document_start: "^= [^=]"
tokenizer: whitespace
min_count: 1
