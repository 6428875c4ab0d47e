// Names benchmarks in words where asv shows their Python names, and captions the open graph.
'use strict';

// asv's pages can read nothing from a file: address.
if (window.location.protocol === 'file:') {
    js_load_failure();
}

window.jQuery && $(document).ready(function () {
    $('.waiting').remove();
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

    // A grey band marks each break, in place of the line that would pass for a step.
    function mark_breaks(plot, context) {
        var index = $.asv.main_json;
        var benchmark = index.benchmarks[$.asv.parse_hash_string(window.location.hash).location[0]];
        if (plot.getPlaceholder().attr('id') !== 'main-graph' || !benchmark) {
            return;
        }
        var offset = plot.getPlotOffset();
        var axis = plot.getXAxes()[0];
        var revisions = Object.keys(index.revision_to_hash).map(Number);
        context.save();
        $.each(benchmark.breaks, function (_, revision) {
            var before = Math.max.apply(null, revisions.filter(function (r) { return r < revision; }));
            var left = Math.max(0, axis.p2c(before) + 4);
            var right = Math.min(plot.width(), axis.p2c(revision) - 4);
            if (right > left - 8) {
                context.fillStyle = 'rgba(225, 228, 232, 0.92)';
                context.fillRect(offset.left + left, offset.top, Math.max(right - left, 2), plot.height());
                context.fillStyle = '#333';
                context.fillText('break', offset.left + left + 4, offset.top + 14);
            }
        });
        context.restore();
    }
    $.plot.plugins.push({init: function (plot) { plot.hooks.draw.push(mark_breaks); }});

    function update() {
        var index = $.asv.main_json;
        name_regressions(index);
        var name = $.asv.parse_hash_string(window.location.hash).location[0];
        var benchmark = index.benchmarks && index.benchmarks[name];
        if (!benchmark) {
            return;
        }
        var facts = [name, 'in ' + benchmark.unit + ', lower is better'];
        $.each(benchmark.breaks, function (_, revision) {
            facts.push('break at ' + index.revision_to_hash[revision].slice(0, 8) + ': not comparable across it');
        });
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
