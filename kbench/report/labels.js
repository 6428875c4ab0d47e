// Names benchmarks in words where asv shows their Python names, and captions the open graph.
'use strict';

$(document).ready(function () {
    var caption = $('<div id="caption"/>').css({height: '46px', overflowY: 'auto'});
    $('#graph').prepend(caption);

    // asv shows a filter only for a label that has several values.
    function sole_labels(params) {
        return ['device', 'device model', 'jax'].filter(function (name) {
            return params[name] && params[name].length === 1;
        }).map(function (name) {
            return name + ' ' + params[name][0];
        });
    }

    // asv's rows do not say which environment regressed, but their links do.
    function name_regressions(index) {
        $('#regressions-body td:first-child > a:not(.named)').each(function () {
            var target = $.asv.parse_hash_string(this.hash);
            var name = target.location[0];
            var where = $.map(target.params, function (values, key) {
                return key in index.params && values[0] ? key + ' ' + values[0] : null;
            });
            var params = this.textContent.slice(name.length).replace(/'|@[0-9a-f]{6}/g, '');
            $(this).addClass('named').text(index.benchmarks[name].title + ' ' + params);
            $(this).after($('<div class="text-muted small"/>').text(where.join(' · ')));
        });
    }

    function update() {
        var index = $.asv.main_json;
        name_regressions(index);
        var name = $.asv.parse_hash_string(window.location.hash).location[0];
        var benchmark = index.benchmarks && index.benchmarks[name];
        if (!benchmark) {
            return;
        }
        var facts = [name, 'in ' + benchmark.unit + ', lower is better'];
        $('#title').text(benchmark.title);
        caption.empty().append(
            $('<div/>').text(benchmark.description),
            $('<small class="text-muted"/>').text(facts.concat(sole_labels(index.params)).join(' · '))
        );
    }

    // asv sets the title when the address changes and when its index arrives: follow both.
    $(window).on('hashchange', function () { setTimeout(update); });
    $(document).ajaxComplete(update);
});
